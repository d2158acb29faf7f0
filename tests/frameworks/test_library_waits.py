"""Hangs inside the real libraries: datasets.map, torch's extension builds, and Hugging Face's downloads."""

import pytest

pytestmark = [pytest.mark.frameworks, pytest.mark.linux]

HUB = """
    import http.server, time
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            for name, value in {"X-Repo-Commit": "a" * 40, "ETag": '"abc"', "Content-Length": 2 * 10**6}.items():
                self.send_header(name, value)
            self.end_headers()
        def do_GET(self):
            self.do_HEAD(), self.wfile.write(bytes(10**6)), time.sleep(600)
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    print(server.server_port, flush=True)
    server.serve_forever()
"""


def mapping(kernel, act, flags=""):
    pytest.importorskip("datasets")
    kernel.ok("import datasets; rows = datasets.Dataset.from_dict({'n': range(100)})")
    return kernel.run(f"""
        %%guarded_train {flags}
        def clean(row):
            if row["n"] == 70:
                {act}
            return row
        len(rows.map(clean, num_proc=2))
    """)


def test_a_slow_map(kernel):
    cell = mapping(kernel, "time.sleep(6)", "--timeout 3")

    assert (cell.result, cell.findings) == ("100", [])


def test_a_map_whose_worker_is_killed(kernel):
    cell = mapping(kernel, "os.kill(os.getpid(), signal.SIGKILL)")

    assert (cell.status, cell.alarms) == ("error", {"worker-killed"})
    assert "It was running clean on shard 1 of the dataset" in cell.finding["evidence"]


def test_a_map_whose_worker_is_blocked(kernel):
    cell = mapping(kernel, "queue.Queue().get()", "--timeout 3")

    assert (cell.report["state"], cell.alarms) == ("stopped", {"worker-stuck"})
    assert "in clean: queue.Queue().get()" in cell.text


def test_an_extension_behind_a_stale_lock(kernel):
    (build := kernel.folder / "build").mkdir()
    (build / "lock").touch()
    kernel.write("one.cpp", 'extern "C" int one() { return 1; }')
    tools = "import ninja, os, torch.utils.cpp_extension as builds; os.environ['PATH'] += ':' + ninja.BIN_DIR"
    kernel.ok(tools)
    source = "%%guarded_train --timeout 3\nbuilds.load('one', ['one.cpp'], build_directory='build', is_python_module=False)"

    cell = kernel.run(source)

    assert (cell.report["state"], cell.alarms) == ("stopped", {"stale-lock"})
    kernel.apply(cell.finding["fixes"][0])
    assert "restart the kernel" in cell.finding["fixes"][0]["summary"]
    kernel.restart(), kernel.ok(tools), kernel.quiet(source)


def test_a_download_from_a_hub_that_stalls(start_kernel, tmp_path):
    settings = {"HF_HOME": str(tmp_path), "HF_HUB_DOWNLOAD_TIMEOUT": "600", "HF_HUB_DISABLE_TELEMETRY": "1"}
    kernel = start_kernel(env=settings | {"no_proxy": "127.0.0.1"})
    kernel.write("hub.py", HUB)
    port = kernel.ok("""
        hub = subprocess.Popen([sys.executable, "hub.py"], stdout=subprocess.PIPE)
        port = int(hub.stdout.readline())
        os.environ["HF_ENDPOINT"] = f"http://127.0.0.1:{port}"
        import huggingface_hub
        port
    """).result

    cell = kernel.run("%%guarded_train --timeout 4\nhuggingface_hub.hf_hub_download('a/b', 'weights.bin')")

    assert (cell.report["state"], cell.alarms) == ("stopped", {"network-stalled"})
    assert f"127.0.0.1:{port}" in cell.finding["title"]
