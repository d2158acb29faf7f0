"""`nbguard inspect` says that nothing is running when that is so, and only then."""

import argparse
import os

import pytest

from nbguard import cli
from nbguard.outside import inspection, readiness
from nbguard.probes import pyspy


def inspect(kernel):
    return cli.inspect(argparse.Namespace(pid=kernel.pid, markdown=False))


@pytest.mark.parametrize("load", [False, True])
def test_idle_or_not(start_kernel, monkeypatch, load):
    kernel = start_kernel(load=load, prelude="import asyncio, os, time")
    monkeypatch.setenv("JUPYTER_RUNTIME_DIR", kernel.env["JUPYTER_RUNTIME_DIR"])
    monkeypatch.setattr(readiness, "_ANSWER_S", 30)

    with_py_spy = inspect(kernel)
    monkeypatch.setattr(pyspy, "program", lambda: None)

    for value, words in (with_py_spy, inspect(kernel)):
        assert (value["idle"], value["findings"]) == (True, [])
        assert words.startswith("Nothing is running")

    monkeypatch.setattr(readiness, "_ANSWER_S", 0.5)
    for wait in ("time.sleep(0.05)", "await asyncio.sleep(0.05)"):
        cell = kernel.start(
            f"print('begun', flush=True)\nwhile not os.path.exists('go'): {wait}\nos.remove('go')"
        )
        cell.wait(lambda cell: cell.stdout)
        assert inspection.idle_report(kernel.pid) is None
        (kernel.folder / "go").touch()
        assert cell.wait().status == "ok"


def test_a_cell_that_is_not_recorded_is_not_blamed_on_a_missing_nbguard(start_kernel, monkeypatch):
    kernel = start_kernel(load=False, prelude="import time")
    monkeypatch.setenv("JUPYTER_RUNTIME_DIR", kernel.env["JUPYTER_RUNTIME_DIR"])
    monkeypatch.setattr(pyspy, "program", lambda: None)
    monkeypatch.setattr(readiness, "_ANSWER_S", 0.5)
    kernel.start("%load_ext nbguard\nprint('begun', flush=True)\ntime.sleep(99)").wait(lambda c: c.stdout)

    with pytest.raises(cli.Refusal, match="needs py-spy") as refusal:
        inspect(kernel)

    assert "not loaded" not in str(refusal.value)


@pytest.mark.parametrize("pid", [os.getpid(), -1, 2**80], ids=["no kernel", "negative", "huge"])
def test_only_a_kernel_is_asked(pid):
    assert not readiness.is_ready(pid)
