"""On the versions that Colab pins: the install, the kernel, and the classic notebook in a browser."""

import contextlib
import re
import secrets
import socket
import subprocess
import urllib.error
import urllib.request

import nbformat
import pytest
from playwright.sync_api import expect

from tests.kernel import PRELUDE, Kernel, end_tree, environment, eventually

pytestmark = [pytest.mark.slow, pytest.mark.packaging, pytest.mark.linux, pytest.mark.timeout(600)]
LOST_BATCH = "%%guarded_train\nprint('got', sum(map(len, DataLoader(Rows(threading.Lock), 4, num_workers=2, collate_fn=list))))"


@pytest.fixture(scope="module")
def kernel(hosted, tmp_path_factory):
    with contextlib.closing(Kernel(tmp_path_factory.mktemp("kernel"), python=hosted.python)) as started:
        assert started.ok("import IPython; IPython.__version__").result == "'7.34.0'"
        yield started


def test_the_install_changes_no_version(hosted):
    assert hosted.before <= hosted.after
    assert {line.partition("==")[0] for line in hosted.after - hosted.before} <= {
        "nbguard",
        "nvidia-ml-py",
        "charset-normalizer",
        "fasteners",
        "safetensors",
        "threadpoolctl",
        "xxhash",
    }


def test_a_lost_batch(kernel):
    cell = kernel.run(LOST_BATCH)

    assert (cell.finding["code"], cell.finding["samples"]) == ("batch-lost", [20, 21, 22, 23])
    assert cell.error.startswith("TrainingStopped")


def test_a_blocked_worker_and_its_line(kernel):
    number = int(kernel.ok("def fetch():\n    queue.Queue().get()\nlen(In) - 1").result)

    cell = kernel.run("%%guarded_train --timeout 3\nlist(DataLoader(Rows(fetch), num_workers=1))")

    assert cell.finding["code"] == "worker-stuck"
    assert cell.finding["evidence"][0] == f"At Cell In[{number}], line 2, in fetch: queue.Queue().get()"


def test_a_bad_label_under_auto(kernel):
    kernel.ok("%nbguard auto")
    cell = kernel.run("""
        model, labels = nn.Linear(3, 4), torch.zeros(32).long()
        labels[19] = 4
        loader = DataLoader(TensorDataset(torch.randn(32, 3), labels), 8)
        for x, y in loader:
            nn.functional.cross_entropy(model(x), y)
    """)
    kernel.ok("%nbguard off")

    assert (cell.finding["code"], cell.finding["samples"]) == ("label-out-of-range", [19])


def test_a_crash_is_told_by_the_next_kernel(hosted, start_kernel):
    kernel = start_kernel(
        python=hosted.python, load=False, prelude="import ctypes\ndef show():\n    ctypes.string_at(0)"
    )
    kernel.ok("%load_ext nbguard")
    assert kernel.run("show()").status == "died"

    told = kernel.restart(now=True).text
    assert "At Cell In[2], line 3, in show: ctypes.string_at(0)" in told
    assert "Called from Cell In[4], line 1: show()" in told


@pytest.fixture
def classic(hosted, browser, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port, token = free.getsockname()[1], secrets.token_hex(16)
    cells = [f"%load_ext nbguard\n{PRELUDE}", LOST_BATCH, LOST_BATCH.replace("train", "train --observe")]
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)), metadata=metadata)
    nbformat.write(notebook, tmp_path / "a.ipynb")
    options = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        f"--port={port}",
        f"--NotebookApp.token={token}",
    ]
    server = subprocess.Popen(
        [hosted.python, "-m", "notebook", *options], cwd=tmp_path, env=environment(tmp_path)
    )

    def answers():
        with contextlib.suppress(urllib.error.URLError):
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                f"http://127.0.0.1:{port}/api"
            )

    try:
        eventually(answers, 90)
        with browser.new_page(viewport={"width": 1200, "height": 1800}) as page:
            page.goto(f"http://127.0.0.1:{port}/notebooks/a.ipynb?token={token}")
            page.wait_for_function(
                "!!(window.Jupyter?.notebook?.kernel?.info_reply?.status && Jupyter.WidgetManager)",
                timeout=90_000,
            )
            yield page
    finally:
        end_tree(server.pid), server.wait(30)


def test_the_card_and_the_panel_in_the_classic_notebook(classic):
    ended, running = (classic.locator(".code_cell .output").nth(number) for number in (1, 2))
    classic.evaluate("Jupyter.notebook.execute_cells([0, 1])")

    expect(ended).to_contain_text("click its code above to select it")
    expect(ended.locator("button:visible")).to_have_text([re.compile("Rerun with num_workers=0")])
    ended.locator(".nbguard pre").last.click()
    assert classic.evaluate("getSelection().toString()").strip() == "%%guarded_train --workers 0"
    ended.get_by_role("button", name="Rerun").click()
    expect(ended).to_contain_text("got 64")

    classic.evaluate("Jupyter.notebook.execute_cells([2])")
    expect(running.get_by_text("press the square stop button")).to_be_visible()
    expect(running.locator("button:visible")).to_have_count(0)
