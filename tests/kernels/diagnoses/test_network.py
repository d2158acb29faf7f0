"""A connection where no byte moves, and those that are only slow."""

import pytest

pytestmark = pytest.mark.linux

SERVER = """
    import socket, sys, time
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    client, _ = listener.accept()
    client.recv(4096)
    client.sendall(b"HTTP/1.1 200 OK\\r\\nContent-Length: 2000\\r\\n\\r\\n" + b"x" * 1000)
    began = time.time()
    while sys.argv[1] == "computes" and time.time() - began < 3:
        pass
    for _ in range(10):
        time.sleep({"stalls": 99, "trickles": 0.3}.get(sys.argv[1], 0))
        client.sendall(b"x" * 100)
"""


@pytest.fixture(autouse=True)
def server(kernel):
    kernel.write("server.py", SERVER)
    kernel.write("fetch.py", "import sys, urllib.request; urllib.request.urlopen(sys.argv[1]).read()")
    kernel.ok("""
        import requests, socket, urllib.request
        from concurrent.futures import ThreadPoolExecutor
        os.environ["no_proxy"] = "127.0.0.1"
        def serve(manner):
            global server, port
            server = subprocess.Popen([sys.executable, "server.py", manner], stdout=subprocess.PIPE)
            port = int(server.stdout.readline())
            return f"http://127.0.0.1:{port}/weights.bin"
    """)
    yield
    kernel.ok("server.kill(), server.wait()")


@pytest.mark.parametrize(
    "line",
    [
        "requests.get(url)",
        "requests.get(url, timeout=600)",
        "ThreadPoolExecutor().submit(lambda: urllib.request.urlopen(url).read()).result()",
        "socket.create_connection(('127.0.0.1', port)).recv(1)",
        "!{sys.executable} fetch.py {url}",
    ],
)
def test_a_stalled_download(kernel, line):
    port = kernel.ok("url = serve('stalls'); port").result

    cell = kernel.run(f"%%guarded_train --timeout 2\n{line}")

    assert (cell.alarms, cell.report["state"]) == ({"network-stalled"}, "stopped")
    assert cell.finding["title"].startswith(f"Nothing has come from 127.0.0.1:{port} for")
    assert ("1 KiB had come" in cell.text) == ("url" in line and "fetch" not in line)


@pytest.mark.parametrize("manner", ["trickles", "computes"])
def test_a_server_that_is_slow(kernel, manner):
    cell = kernel.quiet(
        f"%%guarded_train --timeout 1.5\nlen(urllib.request.urlopen(serve('{manner}')).read())"
    )

    assert (cell.result, cell.findings) == ("2000", [])


def test_a_download_with_a_timeout_of_its_own_gets_only_a_note(kernel, impatient):
    kernel.ok("sooner = mock.patch('nbguard.patterns.waits.BUSY_S', 4); sooner.start();")
    cell = kernel.run("%%guarded_train\nrequests.get(serve('stalls'), timeout=8)")
    kernel.ok("sooner.stop()")

    assert (cell.error.partition(":")[0], cell.alarms) == ("ConnectionError", set())
    assert any(
        finding["code"] == "network-stalled" for report in cell.reports for finding in report["findings"]
    )
