"""Healthy cells of every kind under `auto`, for 30 minutes, with three busy processes for each core."""

from __future__ import annotations

import ast
import contextlib
import itertools
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.workloads import SETUP
from tests.kernel import Kernel

MINUTES = float(os.getenv("NBGUARD_SOAK_MINUTES", "30"))
BURNERS = int(os.getenv("NBGUARD_SOAK_BURNERS", "3"))  # for each core
CELLS = (
    "cnn(0);",
    "cnn(2);",
    "x = sum(range(10**7))",
    "for _ in DataLoader(Rows(lambda: time.sleep(12) or 0, at=0), num_workers=2): pass",
    "for _ in DataLoader(Rows(), 8, num_workers=1, multiprocessing_context='spawn'): pass",
    "for _ in DataLoader(Rows(), 8, num_workers=2): break",
    "kept = DataLoader(Rows(), 8, num_workers=2, persistent_workers=True)\nfor _ in range(3): list(kept)\ndel kept",
    "t = threading.Thread(target=cnn, args=(1,)); t.start(); t.join()",
    "with multiprocessing.Pool(2) as pool: pool.map(sum, [range(10**8)] * 2)",
    "!sleep 11",
)
USAGE = "gc.collect(); me = psutil.Process(); me.memory_info().rss >> 20, me.num_threads(), me.num_fds()"


def run(folder: Path) -> None:
    with contextlib.ExitStack() as stack:
        kernel = stack.enter_context(contextlib.closing(Kernel(folder)))
        kernel.ok(SETUP + "\n%nbguard auto")
        for _ in range(BURNERS * (os.cpu_count() or 1)):
            burner = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(burner.kill)
        began, troubles, count = time.monotonic(), [], 0
        while True:
            for source in itertools.takewhile(lambda _: time.monotonic() - began < MINUTES * 60, CELLS):
                count += 1
                cell = kernel.start(source).wait(limit=900)
                if cell.status != "ok" or cell.alarms or (cell.cards and cell.report["notices"]):
                    troubles.append((source, cell.error, cell.alarms))
            memory, threads, descriptors = ast.literal_eval(kernel.ok(USAGE).result)
            minutes = (time.monotonic() - began) / 60
            print(
                f"{minutes:4.1f} min, {count} cells: {memory} MiB, {threads} threads, {descriptors} descriptors, load {os.getloadavg()[0]:.1f}",
                flush=True,
            )
            if minutes >= MINUTES:
                break
    print(f"{len(troubles)} cells with a warning, a stop or a notice", *troubles, sep="\n")
    if troubles:
        sys.exit(1)
