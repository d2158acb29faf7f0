"""The time that a guard adds to a Pool.map of 100,000 trivial tasks."""

from __future__ import annotations

import contextlib
from pathlib import Path

from benchmarks.overhead import compare
from benchmarks.workloads import GUARD, SETUP
from tests.kernel import Kernel


def run(folder: Path) -> None:
    with contextlib.closing(Kernel(folder)) as kernel:
        kernel.ok(SETUP)
        kernel.ok(GUARD + "mapping()")
        compare(kernel, "the map", "mapping_only()", 24, "ms", ratio=True)
        compare(kernel, "  with the pool's start and end", "mapping()", 24, "ms", ratio=True)
        compare(kernel, "  and with chunksize=1", "mapping(1, 1)", 4, "ms", ratio=True)
