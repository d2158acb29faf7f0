"""The CPU and memory that nbguard's own threads and processes take, and how they grow."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path

import psutil

from benchmarks.figures import show
from benchmarks.workloads import GUARD, SETUP, pairs, value
from tests.kernel import Kernel

METERS = """
def ours():
    "Nanoseconds on a core: of our threads, the one that sends the card for them, and the companion."
    threads = [t for t in threading.enumerate() if t.name.startswith(("nbguard", "IOPub"))]
    paths = [f"/proc/self/task/{thread.native_id}" for thread in threads]
    paths += [f"/proc/{companion}/task/{thread.id}" for thread in psutil.Process(companion).threads()]
    return sum(int(open(path + "/schedstat").read().split()[0]) for path in paths)
def share(steps, pause=0.005):
    "Per cent of a core, for 8 seconds from the third on."
    start, began = time.perf_counter(), None
    for _ in steps:
        time.sleep(pause)
        if began is None and time.perf_counter() - start > 3: before, began = ours(), time.perf_counter()
        if began and (spent := time.perf_counter() - began) > 8: return (ours() - before) / spent / 1e7
def training():
    for x, y in DataLoader(images, 40, sampler=RandomSampler(images, True, 10**7), num_workers=2):
        optimizer.zero_grad(); nn.functional.cross_entropy(net(x), y).backward(); optimizer.step()
        yield
def counting(workers=2, size=10**5, wait=0):
    return DataLoader(range(size), num_workers=workers, collate_fn=lambda rows: time.sleep(wait) or default_collate(rows))
def workers_memory(method):
    "MiB that a worker shares with nobody, and that the kernel and both workers take together."
    batches = iter(DataLoader(images, 4, num_workers=2, multiprocessing_context=method))
    for _ in range(300): next(batches), time.sleep(0.005)
    found = [psutil.Process(worker.pid).memory_full_info() for worker in batches._workers]
    return found[0].uss / 2**20, sum(each.pss for each in [*found, psutil.Process().memory_full_info()]) / 2**20
"""
SHARES = {
    "steps of 5 ms": "share(counting())",
    "  ten times the workers": "share(counting(20))",
    "  ten times the dataset": "share(counting(size=10**6))",
    "steps of 0.5 s": "share(counting(), 0.5)",
    "waits of 0.5 s for data": "share(counting(wait=1))",
    "one long sleep after another": "share(range(9), 4)",
}


def loading(folder: Path) -> None:
    times, memory, companion = [], [], []
    for turn in range(5):
        (own := folder / str(turn)).mkdir()
        with contextlib.closing(Kernel(own, load=False, prelude="import time, torch")) as kernel:
            kernel.ok("list(torch.utils.data.DataLoader(range(9), num_workers=1));")
            process = psutil.Process(kernel.pid)
            before = process.memory_info().rss
            timed = "t = time.perf_counter()\n%load_ext nbguard\n1e3 * (time.perf_counter() - t)"
            times.append(value(kernel, timed))
            kernel.ok(
                GUARD + "for _ in torch.utils.data.DataLoader(range(9), num_workers=1): time.sleep(0.2)"
            )
            memory.append((process.memory_info().rss - before) / 2**20)
            companion.append(kernel.companion.memory_info().rss / 2**20)
    show("%load_ext nbguard", times, "ms")
    show("kernel's memory, after a guarded cell", memory, "MiB more")
    show("companion's memory", companion, "MiB")


def run(folder: Path) -> None:
    loading(folder)
    with contextlib.closing(Kernel(folder)) as kernel:
        kernel.ok(SETUP + METERS)
        kernel.ok(GUARD + "cnn(2)")
        kernel.ok(f"companion = {kernel.companion.pid}")
        for method, turns in (("fork", 5), ("spawn", 3)):
            found = pairs(kernel, f"workers_memory({method!r})", turns)
            show(f"a worker's own memory, {method}", [b[0] - a[0] for a, b in found], "MiB more")
            show("  the kernel's and both workers' together", [b[1] - a[1] for a, b in found], "MiB more")
        cells = [kernel.ok(GUARD + "share(training(), 0)") for _ in range(3)]
        show("CPU, while a CNN trains", [float(cell.result) for cell in cells], "% of a core")
        for name, call in SHARES.items():
            show(f"CPU, {name}", [value(kernel, GUARD + call)], "% of a core")
        kernel.ok("globals().update({f'v{n}': [n] for n in range(10 * len(globals()))})")
        show("CPU,   ten times the variables", [value(kernel, GUARD + "share(counting())")], "% of a core")
        idle = "time.sleep(1); before = ours(); time.sleep(4); (ours() - before) / 4e7"
        show("CPU, in a cell with no guard", [value(kernel, idle)], "% of a core")
        show("the saved card", [len(json.dumps(cells[-1].cards[-1], indent=1)) / 1000], "kB")
