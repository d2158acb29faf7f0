"""GPU readings and CUDA errors in a real kernel, with NVML scripted and the errors raised by the test."""

import json

import pytest

from tests.kernel import environment, run_command
from tests.nvml import GIB, StandIn

pytestmark = [pytest.mark.linux, pytest.mark.slow]
UNTIL_TOLD = "%%guarded_train\nwhile not os.path.exists('over'): time.sleep(0.05)\nos.remove('over')"
ILLEGAL = "raise RuntimeError('CUDA error: an illegal memory access was encountered')"
ON_GPU = """
import torch
class OnGpu(torch.Tensor):
    is_cuda = True
def on_gpu(mebibytes):
    return torch.empty(mebibytes * 2**18).as_subclass(OnGpu)
"""


@pytest.fixture
def nvml(tmp_path):
    return StandIn(tmp_path)


@pytest.fixture
def kernel(start_kernel, nvml):
    """Each test needs a companion of its own, and few need the seconds that torch takes to import."""
    return start_kernel(env=nvml.env, prelude="import ctypes, os, threading, time")


def watch(kernel, until):
    cell = kernel.start(UNTIL_TOLD).wait(lambda cell: cell.cards and until(cell))
    report, text = cell.report, cell.text
    (kernel.folder / "over").touch()
    assert cell.wait().status == "ok"
    return report, text, cell.alarms


def test_readings_and_how_they_degrade(kernel, nvml):
    nvml.script(others=GIB, ecc=3, throttle=0x4, xid=31)
    report, text, alarms = watch(kernel, lambda cell: cell.report["gpus"] and cell.report["elapsed"] > 5)
    assert "GPU 1 87% busy, 5 GiB of 16 GiB, 64 °C" in text
    assert ([gpu["memory_ours"] for gpu in report["gpus"]], alarms, report["findings"]) == (
        [4 * GIB],
        set(),
        [],
    )

    nvml.script(unsupported=1)
    report, _, _ = watch(kernel, lambda cell: cell.report["gpus"])
    assert (
        report["gpus"][0]["unknown"]
        == "Unknown: utilisation, this kernel's share of the memory, temperature, power."
    )

    nvml.script(mig=1)
    report, _, _ = watch(kernel, lambda cell: cell.report["gpus"])
    assert report["gpus"][0]["unknown"] == "Unknown on a MIG instance: utilisation."

    nvml.script(pid=4000002, throttle=0x40, xid=79)
    report, _, alarms = watch(kernel, lambda cell: cell.report["elapsed"] > 5)
    assert (report["gpu_note"], alarms) == ("This kernel is not using a GPU.", set())


def test_our_process_is_found_among_many_larger_ones(kernel, nvml):
    nvml.script(ours=GIB, others=2 * GIB, other_count=60)

    report, _, _ = watch(kernel, lambda cell: cell.report["gpus"])

    assert [gpu["memory_ours"] for gpu in report["gpus"]] == [GIB]


@pytest.mark.parametrize(
    ("script", "code", "words"),
    [
        ({"throttle": 0x40, "heat": 96}, "gpu-throttled", "96 °C"),
        ({"lost": 1}, "gpu-hardware", "no longer answers"),
        ({"xid": 79}, "gpu-hardware", "fallen off the bus"),
        ({"ecc": 2}, "gpu-hardware", "2 uncorrected ECC errors"),
    ],
)
def test_trouble_that_begins_in_mid_run(kernel, nvml, script, code, words):
    _, text, alarms = watch(
        kernel, lambda cell: cell.report["gpus"] and (nvml.script(**script) or cell.alarms)
    )

    assert alarms == {code}
    assert words in text


def test_a_hung_driver_stalls_nothing_and_is_evidence(kernel, nvml):
    nvml.script(hang=1)

    cell = kernel.run(f"%%guarded_train\nos.write(2, b'heard'); time.sleep(5.5)\n{ILLEGAL}")

    assert "heard" in cell.stderr
    assert "The NVIDIA driver has not answered" in "".join(cell.finding["evidence"])


@pytest.mark.parametrize(
    ("xid", "code", "words"), [(31, "cuda-fault", "points to a program"), (48, "gpu-hardware", "double-bit")]
)
def test_an_xid_tells_whose_fault_it_is(kernel, nvml, xid, code, words):
    cell = kernel.start(f"{UNTIL_TOLD}\n{ILLEGAL}").wait(lambda cell: cell.cards and cell.report["gpus"])
    nvml.script(xid=xid)
    (kernel.folder / "over").touch()

    assert (cell.wait().finding["code"], cell.finding["restart"]) == (code, True)
    assert words in cell.text


@pytest.mark.parametrize(
    ("script", "error", "code"),
    [
        ({"xid_gpu": 0}, ILLEGAL, "cuda-fault"),
        ({"xid_gpu": 0, "pid": 4000002}, ILLEGAL, "cuda-fault"),
        ({"mig": 2, "xid_instance": 2}, ILLEGAL, "cuda-fault"),
        ({"mig": 2, "xid_instance": 1}, ILLEGAL, "gpu-hardware"),
        ({}, "raise RuntimeError('CUDA error: device-side assert triggered')", "device-assert"),
    ],
    ids=["another GPU", "in a container", "a MIG neighbour", "our MIG instance", "an error with a cause"],
)
def test_whose_xid_it_is(start_kernel, nvml, script, error, code):
    kernel = start_kernel(env=nvml.env, prelude="import os, sys, time, types")
    kernel.ok("sys.modules['torch.cuda'] = types.SimpleNamespace(_initialized=True)")
    nvml.script(**script)
    cell = kernel.start(f"{UNTIL_TOLD}\n{error}").wait(lambda cell: cell.cards and cell.report["gpus"])
    nvml.script(**script, xid=94)
    (kernel.folder / "over").touch()

    assert cell.wait().finding["code"] == code


def test_a_backward_pass_that_compiles_is_no_wait_for_the_gpu(kernel):
    kernel.ok("""
        import _thread, torch, types, nbguard.diagnoses.gpu_state
        nbguard.diagnoses.gpu_state.STUCK_S = 1
        exec(compile("def work(): time.sleep(6), done.release()", "/torch/_inductor/compile_fx.py", "exec"))
        done = threading.Lock()
        loss = types.SimpleNamespace(backward=done.acquire)
    """)

    kernel.quiet("%%guarded_train\ndone.acquire(), _thread.start_new_thread(work, ())\nloss.backward()")


def test_a_fault_and_the_dead_context_after_it(kernel):
    kernel.ok("from torch import nn")
    first = kernel.run(f"%%guarded_train\nmodel = nn.Linear(2, 2)\n{ILLEGAL}")
    kernel.run("1 / 0")
    later = kernel.run(f"%%guarded_train\n{ILLEGAL}")

    for words in ("Unlikely on GPU 1: heat, at 64 °C", "CUDA_LAUNCH_BLOCKING", "cannot be saved"):
        assert words in first.text
    assert "state_dict" not in first.text
    assert "only because an earlier error" in later.finding["title"]


def test_out_of_memory_names_the_holders_and_can_be_freed(kernel, nvml):
    nvml.script(others=11 * GIB)
    kernel.ok(ON_GPU)
    cell = kernel.run("""
        %%guarded_train
        cache = [on_gpu(1) for _ in range(20)]
        def step():
            activations = on_gpu(64)
            raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        step()
    """)

    assert (cell.finding["code"], cell.finding["restart"]) == ("gpu-out-of-memory", False)
    for words in ("process 4000001, holds 11 GiB", "cache holds 20 MiB", "holds at least 64 MiB"):
        assert words in cell.text
    assert "Freed 64 MiB" in kernel.ok("%nbguard free").stdout
    assert "Nothing was freed" in kernel.ok("%nbguard free").stdout


@pytest.mark.parametrize("wait", ["torch.cuda.synchronize()", "loss.item()"])
def test_a_wait_that_spins_is_timed_and_a_loop_of_short_ones_is_not(kernel, nvml, wait):
    """The threshold of a minute has its own test among the rules'."""
    kernel.ok(f"""
        import functools, torch, types, nbguard.diagnoses.gpu_state
        nbguard.diagnoses.gpu_state.STUCK_S = 3
        spin = ctypes.CDLL({str(nvml.library)!r}).spin_while_scripted
        def arrange(call):
            global loss
            loss = types.SimpleNamespace(item=call)
            torch.cuda.synchronize = lambda: call()
        arrange(functools.partial(ctypes.CDLL(None).usleep, 500_000))
    """)
    kernel.quiet(f"%%guarded_train\nfor _ in range(14): {wait}")
    nvml.script(spin=1, busy=100)

    cell = kernel.start(f"%%guarded_train\narrange(spin)\n{wait}").wait_for_alarm()
    text = cell.text
    nvml.script()

    assert cell.wait().alarms == {"gpu-stuck"}
    assert f"line 3: {wait}" in text
    assert "reads 100% busy" in text


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ({}, "Stand-in 16GB, 87% busy"),
        ({"init": 9}, "not running"),
        ({"init": 18}, "reboot"),
        ({"count": 0}, "no GPU"),
    ],
)
def test_doctor(nvml, tmp_path, script, words):
    nvml.script(**script)

    checks = json.loads(run_command("doctor", "--json", env=environment(tmp_path) | nvml.env).stdout)[
        "checks"
    ]

    assert words in next(check["detail"] for check in checks if check["name"].startswith("GPU"))
