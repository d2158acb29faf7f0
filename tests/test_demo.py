"""`nbguard demo` and `nbguard help`."""

import contextlib
import importlib.util
import json
import subprocess
import sys
import urllib.request

import pytest

from nbguard import cli
from nbguard.diagnoses.core.diagnosis import catalogue
from nbguard.outside import demo
from tests.kernel import end_tree, environment, eventually


@pytest.mark.slow
def test_the_tour_is_copied_and_served(tmp_path):
    (folder := tmp_path / "my work").mkdir()
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"]
    command = [sys.executable, "-m", "nbguard", "demo", "--", *options]

    def server():
        for file in tmp_path.glob("jupyter_runtime_dir/jpserver-*.json"):
            with contextlib.suppress(ValueError):  # it is being written
                return json.loads(file.read_text())
        return None

    with subprocess.Popen(command, cwd=folder, env=environment(tmp_path)) as started:
        try:
            found = eventually(server, limit=90)
            address = f"{found['url']}api/contents/{demo.NAME}?token={found['token']}"
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            notebook = json.load(direct.open(address, timeout=60))["content"]
        finally:
            end_tree(started.pid)

    assert notebook["cells"][0]["source"].startswith("# A tour of nbguard")


def test_it_overwrites_nothing_and_says_what_to_install(tmp_path, monkeypatch, capsys):
    (tmp_path / demo.NAME).write_text("my notes")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name == "torch")

    assert cli.main(["demo"]) == 1

    assert "-m pip install scikit-learn jupyterlab" in capsys.readouterr().err
    assert (tmp_path / demo.NAME).read_text() == "my notes"


def test_each_code_has_its_paragraph(capsys):
    for code, diagnosis in catalogue().items():
        assert cli.main(["help", code]) == 0

        said = capsys.readouterr().out
        assert said.startswith(f"{code}\n\n{diagnosis.manual.split()[0]}")
        assert "](" not in said


def test_an_unknown_code_gets_the_list(capsys):
    assert cli.main(["help", "batch-lots"]) == 1
    assert "batch-lost" in capsys.readouterr().err


def test_the_card_leads_to_the_paragraph(kernel):
    card = kernel.run("%%guarded_train\nraise MemoryError").cards[-1]["text/html"]

    assert "%nbguard help out-of-memory" in card
    assert kernel.ok("%nbguard help out-of-memory").stdout.startswith("out-of-memory\n\n")
