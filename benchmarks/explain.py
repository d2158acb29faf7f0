"""`nbguard explain` on large logs: time, and the most memory that it used."""

from __future__ import annotations

import subprocess
import sys
import time
from pathlib import Path

from benchmarks.figures import show

LINES = {
    "progress bars": "\x1b[32mEpoch 3\x1b[0m: 100%|█████| 782/782 [00:41<00:00, 18.9it/s, loss=0.412]\n",
    "device asserts": "X.cu:1: kernel: block: [0,0,0], thread: [3,0,0] Assertion `t >= 0 && t < "
    "n_classes` failed.\n",
    "near misses on one line": "CUDA erro Traceback File line MemoryErro terminated wit ",
}
ERROR = "\nRuntimeError: CUDA error: device-side assert triggered\n"
MEASURED = (  # not ru_maxrss, which starts at the parent's size
    "import sys; from nbguard.cli import main; main(sys.argv[1:]);"
    "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0], file=sys.stderr)"
)


def run(folder: Path) -> None:
    for name, line in LINES.items():
        for megabytes in (10, 100):
            log = folder / "big.log"
            with log.open("wb") as file:
                for _ in range(megabytes):
                    file.write(line.encode() * (10**6 // len(line.encode())))
                file.write(ERROR.encode())
            seconds, memory = [], []
            for _ in range(3):
                began = time.perf_counter()
                done = subprocess.run(
                    [sys.executable, "-c", MEASURED, "explain", log], capture_output=True, check=True
                )
                seconds.append(time.perf_counter() - began)
                memory.append(int(done.stderr) / 1024)
                assert b"ERROR [" in done.stdout
            show(f"explain, {megabytes} MB of {name}", seconds, "s")
            show("  peak memory", memory, "MiB")
