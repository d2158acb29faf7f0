"""A worker's pid may have become a stranger's by the time that nbguard would end it."""

import subprocess
import sys
import types

import psutil
import pytest

from nbguard.loader.worker_handle import WorkerHandle

pytestmark = pytest.mark.linux


@pytest.fixture
def child():
    with subprocess.Popen([sys.executable, "-c", "print(input())"], stdin=subprocess.PIPE) as started:
        yield started
        started.kill()


def handle_of(pid):
    handle = WorkerHandle(0, types.SimpleNamespace(pid=pid))
    handle.pid = pid
    return handle


def test_a_worker_is_killed(child):
    handle_of(child.pid).kill()

    assert child.wait() == -9


def test_a_later_process_with_its_pid_is_not(child, monkeypatch):
    handle = handle_of(child.pid)
    with monkeypatch.context() as patch:  # psutil knows a process by its pid and its time of start
        patch.setattr(psutil.Process, "_get_ident", lambda process: (process.pid, 1.0))
        handle._identify()

    handle.kill()

    child.communicate(b"still here\n")
    assert child.returncode == 0
