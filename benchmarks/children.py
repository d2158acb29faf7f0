"""The cost of starting processes from a guarded cell: scripts, forked trials and a loader's workers."""

from __future__ import annotations

import contextlib
from pathlib import Path

from benchmarks.overhead import compare
from benchmarks.workloads import GUARD, SETUP
from tests.kernel import Kernel

CHILDREN = """
import resource
def scripts(count=20):
    "The CPU time of a Python that does nothing."
    spent = lambda: sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    before = spent()
    for _ in range(count): subprocess.run([sys.executable, "-c", "pass"], check=True)
    return 1e3 * (spent() - before) / count
def with_no_loader():
    for start in range(0, 120, 40): net(images.tensors[0][start : start + 40]).sum().backward()
def with_a_loader():
    for x, y in DataLoader(Subset(images, range(120)), 40): net(x).sum().backward()
def trials(trial, count=100):
    began = time.perf_counter()
    for _ in range(count):
        process = multiprocessing.Process(target=trial)
        process.start(), process.join()
    return 1e3 * (time.perf_counter() - began) / count
"""


def run(folder: Path) -> None:
    with contextlib.closing(Kernel(folder)) as kernel:
        kernel.ok(SETUP + CHILDREN)
        kernel.ok(GUARD + "cnn(2)")
        compare(kernel, "a Python child's CPU", "scripts()", 16, "ms")
        compare(
            kernel, "each of 100 forked trials of 3 steps", "trials(with_no_loader)", 12, "ms", ratio=True
        )
        compare(kernel, "  from a DataLoader", "trials(with_a_loader)", 12, "ms", ratio=True)
        compare(kernel, "starting 2 workers, fork", "starting('fork', 7)", 50, "ms", ratio=True)
        compare(kernel, "starting 2 workers, spawn", "starting('spawn', 1)", 16, "ms", ratio=True)
