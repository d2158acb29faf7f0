"""VS Code and job schedulers signal the kernel's whole family."""

import signal

import psutil
import pytest

from tests.kernel import eventually

pytestmark = pytest.mark.linux
IN_VS_CODE = "__vsc_ipynb_file__ = '/notebooks/train.ipynb'"
WAITS = "%%guarded_train\nprint('begun', flush=True); time.sleep(99)"


@pytest.fixture
def kernel(start_kernel):
    return start_kernel(prelude="import os, time")


def signal_all(kernel, number):
    process = psutil.Process(kernel.pid)
    for each in (kernel.companion, *process.children(recursive=True), process):
        each.send_signal(number)


def test_an_interrupt_leaves_the_companion_alone(kernel):
    cell = kernel.start(WAITS).wait(lambda cell: cell.stdout)
    companion = kernel.companion

    signal_all(kernel, signal.SIGINT)

    assert cell.wait().report["state"] == "interrupted"
    assert kernel.quiet("%%guarded_train\nos.write(2, b'heard\\n');").stderr == "heard\n"
    assert kernel.companion == companion
    assert "Traceback" not in kernel.terminal


@pytest.mark.parametrize(("front_end", "codes"), [(IN_VS_CODE, []), ("pass", ["kernel-killed"])])
def test_sigterm_is_a_restart_only_in_vs_code(kernel, front_end, codes):
    kernel.ok(front_end)
    kernel.start(WAITS).wait(lambda cell: cell.stdout)
    companion = kernel.companion

    signal_all(kernel, signal.SIGTERM)
    eventually(lambda: not companion.is_running() or companion.status() == psutil.STATUS_ZOMBIE)
    told = kernel.restart(now=True)

    assert [finding["code"] for finding in told.findings] == codes
    assert not codes or "SIGTERM" in told.text


def test_a_crash_in_vs_code_is_still_told(kernel):
    kernel.ok(IN_VS_CODE)
    kernel.run("%%guarded_train\n__import__('ctypes').string_at(0)")

    assert kernel.restart(now=True).finding["code"] == "kernel-crashed"
