"""`nbguard inspect`, on kernels that never loaded nbguard."""

import argparse
import contextlib
import json
import re
import time

import psutil
import pytest

from nbguard import cli
from nbguard.outside import inspection
from nbguard.probes import pyspy
from nbguard.record.reading import Record
from tests.kernel import Kernel, eventually, run_command

pytestmark = [pytest.mark.linux, pytest.mark.slow, pytest.mark.sampled]
NO_TORCH = "import multiprocessing, os, queue"


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    with contextlib.closing(Kernel(tmp_path_factory.mktemp("kernel"), load=False)) as kernel:
        yield kernel


@pytest.fixture
def inspect(start_kernel, bare):
    def run(source, load=False, has_a_cause=False):
        lasting = load or "pthread_mutex" in source or "spawn" in source  # so the shared one would be spoilt
        kernel = (
            start_kernel(load=load, **{"prelude": NO_TORCH} if load and "torch" not in source else {})
            if lasting
            else bare
        )
        cell = kernel.start(f"print('begun', flush=True)\n{source}").wait(lambda cell: cell.stdout)
        if "spawn" in source:
            eventually(lambda: any(c.status() == "zombie" for c in psutil.Process(kernel.pid).children()))
        settled = time.monotonic() + 1
        if "BrokenPipeError" in cell.wait(lambda cell: time.monotonic() > settled).error:
            pytest.skip("this Python raises where older ones hang")
        done = run_command("inspect", kernel.pid, "--json", env=kernel.env)
        if has_a_cause and not json.loads(done.stdout)["findings"]:  # a busy machine had not begun the wait
            done = run_command("inspect", kernel.pid, "--json", env=kernel.env)
        if not lasting:
            kernel.manager.interrupt_kernel(), cell.wait()
            kernel.run("1 / 0"), kernel.ok("import gc; gc.collect()")  # which drops its workers
        if "system refuses" in done.stderr:
            pytest.skip(done.stderr)
        return json.loads(done.stdout)

    return run


@pytest.mark.parametrize(
    ("source", "code"),
    [
        ("list(DataLoader(Rows(threading.Lock), 4, num_workers=2, collate_fn=list))", "batch-lost"),
        ("queue.Queue().get()", "cell-stuck"),
        (
            "time.sleep(.2); m = bytes(64)\nwhile True: ctypes.PyDLL(None).pthread_mutex_lock(m)",
            "kernel-frozen",
        ),
        (
            "list(DataLoader(Rows(at=bytes(10**7)), num_workers=1, multiprocessing_context='spawn'))",
            "cell-definition",
        ),
    ],
)
def test_a_hang_is_named(inspect, source, code):
    assert [finding["code"] for finding in inspect(source)["findings"]] == [code]


@pytest.mark.parametrize(
    ("source", "code"),
    [
        (
            "def never(_): queue.Queue().get()\nwith multiprocessing.get_context('fork').Pool(2) as pool: pool.map(never, [1, 2])",
            "worker-stuck",
        ),
        (
            "with multiprocessing.get_context('fork').Pool(2) as pool: pool.map(os._exit, [1])",
            "worker-crashed",
        ),
        ("!read answer", "child-wants-input"),
        (
            "import socket; s = socket.create_server(('127.0.0.1', 0)); socket.create_connection(s.getsockname()).makefile().read()",
            "network-stalled",
        ),
        (
            "from torch.utils.file_baton import FileBaton\nopen('lock', 'w').close()\n(lambda build_directory: FileBaton('lock').wait())('.')",
            "stale-lock",
        ),
    ],
)
@pytest.mark.parametrize("load", [False, True])
def test_a_wait_outside_a_loader(inspect, source, code, load):
    report = inspect(source, load=load, has_a_cause=True)

    assert [finding["code"] for finding in report["findings"]] == [code]


def test_with_no_cause_it_says_where_and_needs_no_rights_once_loaded(start_kernel, monkeypatch):
    kernel = start_kernel(prelude="import time")
    kernel.start("time.sleep(99)")
    monkeypatch.setenv("JUPYTER_RUNTIME_DIR", kernel.env["JUPYTER_RUNTIME_DIR"])
    monkeypatch.setattr(pyspy, "program", lambda: None)
    eventually(lambda: Record(kernel.records[0]).evidence.waits.where)

    _, words = cli.inspect(argparse.Namespace(pid=kernel.pid, markdown=False))

    assert re.search(r"Sleeping.* at Cell In\[\d\], line 1: time.sleep\(99\)", words)
    assert "cannot tell whether this will end" in words


def test_a_stuck_worker_and_its_sample(inspect):
    (finding,) = inspect("list(DataLoader(Rows(queue.Queue().get), 4, num_workers=2))")["findings"]

    assert (finding["code"], finding["worker"], finding["samples"]) == ("worker-stuck", 1, [21])


@pytest.mark.parametrize(
    "source",
    [
        "time.sleep(99)",
        "for _ in DataLoader(Rows(size=10**6), num_workers=2): pass",
        "input()",
        "list(DataLoader(Rows(lambda: time.sleep(99)), num_workers=2))",
    ],
)
def test_a_healthy_kernel_raises_no_alarm(inspect, source):
    report = inspect(source)

    assert {finding["severity"] for finding in report["findings"]} <= {"note"}
    assert "Kernel (pid" in report["stacks"]


def test_torn_readings_are_tried_again(start_kernel, tmp_path, monkeypatch):
    if (real := pyspy.program()) is None:
        pytest.skip("py-spy is not installed")
    flaky = tmp_path / "py-spy"
    flaky.write_text(
        f'#!/bin/sh\necho >> "$0.tries"\n[ $(wc -l < "$0.tries") -gt 4 ] && exec "{real}" "$@"\n'
        "echo Error: Failed to get stack traces >&2; exit 1\n"
    )
    flaky.chmod(0o700)
    monkeypatch.setattr(pyspy, "program", lambda: str(flaky))

    try:
        report, _ = inspection.inspect(start_kernel(load=False, prelude="").pid, seconds=0.2)
    except pyspy.Unavailable as reason:
        if "system refuses" not in str(reason):
            raise
        pytest.skip(str(reason))

    assert report.state == "inspected"
