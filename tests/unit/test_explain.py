"""`nbguard explain`, on logs put together from the lines that the libraries print."""

import io
import json
import textwrap
from pathlib import Path

import pytest
from hypothesis import given, reject
from hypothesis import strategies as st

from nbguard.logs import pasted
from nbguard.model.codec import FormatError
from nbguard.outside.explaining import explain


def traceback(place, error):
    frame = f'  File "/env/lib/python3.9/{place[0]}", line 7, in {place[1]}\n    call()\n'
    return f"Traceback (most recent call last):\n{frame}{error}\n"


FEED = ("multiprocessing/queues.py", "_feed")
SPAWN = ("multiprocessing/spawn.py", "spawn_main")
DUMP = ("multiprocessing/reduction.py", "dump")
DIED = "RuntimeError: DataLoader worker (pid(s) 1234) exited unexpectedly\n"
ASSERT = "/pytorch/aten/cuda/X.cu:1: kernel: block: [0,0,0], thread: [3,0,0] Assertion `{}` failed.\n"
TRIGGERED = "RuntimeError: CUDA error: device-side assert triggered\n"
CAUGHT = "BadZipFile: Caught BadZipFile in DataLoader worker process 2.\nOriginal "
LOGS = {
    "batch-lost": traceback(FEED, "TypeError: cannot pickle '_thread.lock' object"),
    "cuda-in-worker": traceback(FEED, "RuntimeError: CUDA error: mapping of buffer object failed"),
    "cell-definition": traceback(
        SPAWN, "AttributeError: Can't get attribute 'Faces' on <module '__main__' (built-in)>"
    )
    + DIED,
    "missing-main-guard": "RuntimeError:\n        An attempt has been made to start a new process "
    "before the\n"
    "        current process has finished its bootstrapping phase.\n" + DIED,
    "unpicklable-dataset": traceback(DUMP, "TypeError: h5py objects cannot be pickled"),
    "worker-stuck": "RuntimeError: DataLoader timed out after 60 seconds\n",
    "worker-crashed": "RuntimeError: DataLoader worker (pid 77) is killed by signal: Segmentation fault.\n"
    + DIED,
    "worker-killed": "RuntimeError: DataLoader worker (pid 77) is killed by signal: Killed.\n" + DIED,
    "shared-handle": CAUGHT
    + traceback(("zipfile.py", "read"), "zipfile.BadZipFile: Bad CRC-32 for file 'a.png'"),
    "too-many-open-files": "RuntimeError: received 0 items of ancdata\nRuntimeError: Pin memory "
    "thread exited\n",
    "shared-memory-full": "RuntimeError: DataLoader worker (pid 77) is killed by signal: Bus error.\n" + DIED,
    "windows-commit-limit": "OSError: [WinError 1455] Le fichier de pagination est insuffisant pour cette "
    "opération\n" + DIED,
    "out-of-memory": "[812.5] Out of memory: Killed process 4321 (python) total-vm:31000000kB\n",
    "disk-full": "RuntimeError: [enforce fail at inline_container.cc:424] . unexpected pos 64 vs 0\n",
    "kernel-crashed": "Fatal Python error: Segmentation fault\n[I 10:00:00 App] KernelRestarter: "
    "restarting kernel (1/5)\n",
    "kernel-killed": "epoch 3\nKilled\n",
    "duplicate-openmp": "OMP: Error #15: Initializing libiomp5md.dll, but found libiomp5md.dll already "
    "initialized.\n",
    "cuda-library-missing": "Could not locate cudnn_ops_infer64_8.dll. Please make sure it is in your "
    "library path!\n",
    "index-out-of-range": ASSERT.format("srcIndex < srcSelectDimSize")
    + "RuntimeError: CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`\n",
    "label-out-of-range": ASSERT.format("t >= 0 && t < n_classes") + TRIGGERED,
    "bce-out-of-range": ASSERT.format("input_val >= zero && input_val <= one") + TRIGGERED,
    "short-last-batch": "ValueError: Expected more than 1 value per channel when training, got input "
    "size [1, 8]\n",
    "device-assert": ASSERT.format("sum > accZero") + TRIGGERED,
    "cuda-fault": "terminate called after throwing an instance of 'c10::Error'\n  what():  CUDA error: "
    "unspecified launch failure\n"
    "ProcessExitedException: process 0 terminated with signal SIGABRT\n",
    "gpu-out-of-memory": "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 20.00 MiB. GPU 0 "
    "has a total capacty of 8 GiB\n",
    "gpu-hardware": "NVRM: Xid (PCI:0000:01:00): 79, GPU has fallen off the bus.\nRuntimeError: CUDA "
    "error: unspecified launch failure\n",
    "gpu-throttled": "    HW Thermal Slowdown               : Active\n",
    "gpu-unsupported": "RuntimeError: CUDA error: no kernel image is available for execution on the device\n",
    "rank-stuck": "[Rank 1] Watchdog caught collective operation timeout: "
    "WorkNCCL(OpType=ALLREDUCE)\nterminate called\n",
    "rank-crashed": "torch.multiprocessing.spawn.ProcessExitedException: process 1 terminated with "
    "exit code 3\n",
}
NOISE = "Epoch 3: 100%|#####| 782/782 [00:41<00:00, 18.9it/s, loss=0.412]\n"


def by_line(change):
    return lambda text: "".join(change(line) + "\n" for line in text.splitlines())


MANGLINGS = {
    "as printed": str,
    "curly quotes": lambda text: text.translate({ord('"'): 0x201C, ord("'"): 0x2019}),
    "no indentation": by_line(str.strip),
    "colours": by_line(lambda line: "\x1b[0;31m" + line.replace(":", "\x1b[0m:", 1)),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "rank prefix": by_line(lambda line: f"[rank0]: {line}"),
    "time prefix": by_line(lambda line: f"2024-05-01T10:00:00.123Z {line}"),
    "wrapped at words": by_line(lambda line: textwrap.fill(line, 60)),
    "cut at a column": by_line(lambda line: "\n".join(line[at : at + 47] for at in range(0, len(line), 47))),
}


def codes(data):
    return [
        finding.code
        for finding in explain(io.BytesIO(data if isinstance(data, bytes) else data.encode())).findings
    ]


@pytest.mark.parametrize("mangling", MANGLINGS)
@pytest.mark.parametrize("code", LOGS)
def test_the_root_cause_alone(code, mangling):
    assert codes(MANGLINGS[mangling](NOISE + LOGS[code])) == [code]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252", "cp850"])
def test_encodings(encoding):
    assert codes(LOGS["windows-commit-limit"].encode(encoding)) == ["windows-commit-limit"]


@pytest.mark.parametrize(
    "before",
    [
        bytes(300),
        b"\xff\xfe bad\x81\n",
        "页面文件太小\n".encode("gbk"),
        "██▌ 1/2\r".encode()[1:] * 99 + b"\n",
    ],
    ids=["NULs", "broken bytes", "GBK", "cut in mid-character"],
)
@pytest.mark.parametrize("code", ["index-out-of-range", "batch-lost"])
def test_a_log_with_rubbish_in_it(code, before):
    assert codes(before + LOGS[code].encode()) == [code]


@pytest.mark.parametrize("shift", range(3))
def test_a_long_log_in_chinese_whose_first_piece_ends_in_mid_character(shift):
    log = "x" * shift + "正在加载训练数据，请稍候。模型已经保存到输出目录\n" * 20_000  # noqa: RUF001

    assert codes(log + LOGS["batch-lost"]) == ["batch-lost"]


@pytest.mark.parametrize("words", ["MPS backend out of memory", "CUDA driver error: out of memory"])
def test_other_gpus_memory(words):
    assert codes(f"RuntimeError: {words}\n") == ["gpu-out-of-memory"]


@given(st.sampled_from(["batch-lost", "label-out-of-range", "cell-definition"]), st.integers(-2000, 300))
def test_an_error_across_the_edge_of_a_piece(code, shift):
    before = (NOISE * 17_000)[: pasted.PIECE + shift] + "\n"

    assert codes(before + LOGS[code] + NOISE * 100) == [code]


@pytest.mark.parametrize(
    "text",
    [
        "",
        NOISE,
        "AssertionError: can only test a child process\n",
        "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.\n",
        traceback(("pickle.py", "load"), "AttributeError: Can't get attribute 'Net' on <module '__main__'>"),
        traceback(("copy.py", "deepcopy"), "TypeError: cannot pickle '_thread.lock' object"),
        "zipfile.BadZipFile: Bad CRC-32 for file 'a.png'\n",
        '   1180     raise RuntimeError("Too many open files")\nKeyError: 3\n',
        "# this avoids CUDA out of memory errors\n",
        "IndexError: index 5 is out of bounds for dimension 0 with size 3\n",
        "    HW Thermal Slowdown               : Not Active\n",
    ],
)
def test_lookalikes(text):
    assert codes(text) == []


@given(st.binary(max_size=300))
def test_noise_is_no_known_failure(data):
    try:
        found = codes(b" " + data)
    except FormatError:  # it is no text at all, so this example does not count
        reject()
    assert found == []


def test_only_a_notebooks_outputs_count():
    error = {
        "output_type": "error",
        "ename": "IndexError",
        "evalue": "Target 9 is out of bounds.",
        "traceback": [],
    }
    cells = [{"source": [LOGS["gpu-out-of-memory"]]}, {"source": [], "outputs": [error]}]

    assert codes(json.dumps({"cells": cells}, indent=1)) == ["label-out-of-range"]


def test_cuda_in_a_forked_rank_is_not_a_loaders_worker():
    log = "ProcessRaisedException:\n-- Process 0 terminated with the following error:\n" + traceback(
        ("torch/cuda/__init__.py", "_lazy_init"),
        "RuntimeError: Cannot re-initialize CUDA in forked subprocess.",
    )

    (finding,) = explain(io.BytesIO(log.encode())).findings

    assert (finding.code, "before the launch" in finding.title) == ("rank-crashed", True)


def test_a_screenshot_is_refused():
    with pytest.raises(FormatError, match="picture"):
        codes((Path(__file__).parents[2] / "docs/images/sidebar-stuck-dark.png").read_bytes())
