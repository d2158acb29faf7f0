"""What `explain` makes of short pastes, and of what people write around them."""

import io

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from nbguard.outside.explaining import explain
from nbguard.views import text

ILLEGAL = "RuntimeError: CUDA error: an illegal memory access was encountered"
FEEDER = 'File "/lib/multiprocessing/queues.py", line 244, in _feed\n  obj = _ForkingPickler.dumps(obj)\n'


def finding(log):
    return explain(io.BytesIO(log.encode())).findings[0]


@pytest.mark.parametrize(
    ("log", "code"),
    [
        (
            "RuntimeError: cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
            "gpu-out-of-memory",
        ),
        (
            "ncclUnhandledCudaError: Call to CUDA function failed.\nCuda failure 2 'out of memory'",
            "gpu-out-of-memory",
        ),
        ("torch.OutOfMemoryError: HIP out of memory. Tried to allocate 2.00 GiB", "gpu-out-of-memory"),
        (
            'RuntimeError: NVML_SUCCESS == r INTERNAL ASSERT FAILED at "CUDACachingAllocator.cpp":830',
            "gpu-out-of-memory",
        ),
        ("RuntimeError: Triton Error [CUDA]: device-side assert triggered", "device-assert"),
        (
            "a.py:30: unknown: block: [0,0,0], thread: [4,0,0] Assertion `index out of bounds: 0 <= tmp4 "
            "< 10` failed.",
            "index-out-of-range",
        ),
        (
            "ScatterGatherKernel.cu:144: operator(): block: [0,0,0], thread: [3,0,0] "
            'Assertion `idx_dim >= 0 && idx_dim < index_size && "index out of bounds"` failed.',
            "index-out-of-range",
        ),
        (
            "TensorCompare.cu:110: block: [0,0,0], thread: [0,0,0] Assertion `probability tensor contains "
            "either `inf`, `nan` or element < 0` failed.",
            "device-assert",
        ),
        (
            "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=5, OpType=ALLREDUCE) "
            "ran for 600000 milliseconds before timing out.",
            "rank-stuck",
        ),
        ("[812.5] Out of memory: Killed process 5120 (python) total-vm:91kB", "out-of-memory"),
        (FEEDER + "ValueError: an odd reason", "batch-lost"),
        (
            "File \"/lib/multiprocessing/popen_spawn_posix.py\", line 47, in _launch\nTypeError: cannot pickle 'Lock' object",
            "unpicklable-dataset",
        ),
        (
            'File "/torch/multiprocessing/reductions.py", line 2, in reduce_tensor\n'
            "RuntimeError: CUDA error: invalid argument",
            "cuda-in-worker",
        ),
        (
            "RuntimeError: cuda runtime error (801) : operation not supported at "
            r"..\torch\csrc\generic\StorageSharing.cpp:247",
            "cuda-in-worker",
        ),
    ],
)
def test_a_short_paste(log, code):
    assert finding(log).code == code


def test_apples_gpu_gets_no_advice_for_cuda():
    said = text.finding_text(finding("RuntimeError: MPS backend out of memory (MPS allocated: 8 GB)"))

    assert "Apple" in said
    assert "cuda" not in said.lower()


@seed(3)
@given(
    st.sampled_from(
        ["", "Hi all, I get this: ", "My training stops with\n", "I am new to this. Here is the log: "]
    ),
    st.sampled_from([" ", "\n", "\n\n"]),
    st.sampled_from(["", "Any ideas?", "I tried rebooting.", "Can anyone help", "Thanks in advance!"]),
)
def test_prose_is_never_quoted(before, gap, after):
    assert finding(before + ILLEGAL + gap + after).evidence[0] == ILLEGAL


def test_a_phrase_in_a_persons_own_sentence():
    assert finding("I keep getting CUDA out of memory when I train my cat model").evidence == (
        "CUDA out of memory",
    )


def test_a_bare_exit_gets_its_causes_and_an_experiment():
    found = finding("RuntimeError: DataLoader worker (pid(s) 12, 13) exited unexpectedly")

    assert (
        found.explanation.index("main guard")
        < found.explanation.index("memory")
        < found.explanation.index("crash")
    )
    assert "num_workers=0" in found.fixes[0].summary


@pytest.mark.parametrize(
    ("progress", "last"),
    [
        ("Epoch 3:  99%|███| 195/196 [00:31<00:00]", True),
        ("Epoch 10/10, batch 20/196", False),
        ("Epoch [10/10]", False),
    ],
)
def test_cudnn_on_an_epochs_last_batch(progress, last):
    fixes = finding(f"{progress}\nRuntimeError: cuDNN error: CUDNN_STATUS_EXECUTION_FAILED").fixes

    assert ("drop_last=True" in fixes[0].summary) == last
