"""The time that a guard adds to a healthy run, in pairs of cells in one kernel."""

from __future__ import annotations

import contextlib
import statistics
import time
from pathlib import Path

from benchmarks.figures import show
from benchmarks.workloads import EPOCHS, GUARD, SETUP, cpu_time, pairs
from tests.kernel import Kernel


def compare(kernel: Kernel, name: str, call: str, turns: int, unit: str, ratio: bool = False) -> None:
    found = pairs(kernel, call, turns)
    name += f" (unguarded {statistics.median(plain for plain, _ in found):.3g} {unit})"
    show(name, [b / a if ratio else b - a for a, b in found], "x" if ratio else f"{unit} more")


def empty_cells(kernel: Kernel, name: str, setting: str = "auto") -> None:
    def round_trip(source: str) -> float:
        began = time.perf_counter()
        cell = kernel.ok(source)
        assert len(cell.messages) == 3, "it has output"
        return 1e3 * (time.perf_counter() - began)

    kernel.ok("config = nbguard.notebook.extension.current().config; config.record_every_cell = False")
    # Each of the two sets how the other will run.
    found = [
        (round_trip(f"config.{setting} = True"), round_trip(f"config.{setting} = False")) for _ in range(300)
    ]
    name += f" (unguarded {statistics.median(plain for plain, _ in found):.3g} ms)"
    show(name, [guarded - plain for plain, guarded in found], "ms more")


def run(folder: Path) -> None:
    with contextlib.closing(Kernel(folder)) as kernel:
        kernel.ok(SETUP)
        kernel.ok(GUARD + "cnn(2)")
        empty_cells(kernel, "an empty cell under auto")
        empty_cells(kernel, "an empty cell, recorded only", "record_every_cell")
        compare(kernel, "empty loop, a batch", "empty_in_blocks()", 50, "µs")
        compare(kernel, "  over a whole cell of 0.2 s", "empty()", 100, "µs")
        compare(kernel, "  at ten times the batches", "empty(200000)", 12, "µs")
        compare(kernel, "a sample, in a worker", "in_worker()", 20, "µs")
        for workers in (0, 2):
            compare(kernel, f"CNN step, {workers} workers", f"cnn({workers})", 40, "ms", ratio=True)
            found = pairs(kernel, EPOCHS.format(workers=workers), 30, cpu_time)
            show("  the CPU time of a cell of 480 steps", [b / a for a, b in found], "x")
        kernel.ok("globals().update({f'v{n}': [n] for n in range(10 * len(globals()))})")
        empty_cells(kernel, "an empty cell, at ten times the variables")
