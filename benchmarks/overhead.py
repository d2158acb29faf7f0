"""What a guard costs a healthy run. Variants take turns in one kernel, so that drift hits all alike."""

from __future__ import annotations

import ast
import compileall
import contextlib
import json
import statistics
import time
from pathlib import Path
from typing import Any

import psutil

import nbguard
from benchmarks.figures import show
from tests.kernel import Kernel

SETUP = """
import gc, psutil
torch.set_num_threads(1)
net = nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(4608, 10))
optimizer = torch.optim.SGD(net.parameters(), 0.01)
images = TensorDataset(torch.randn(32 * 120, 1, 16, 16), torch.randint(10, (32 * 120,)))
def cnn(workers):
    stamps = []
    for x, y in DataLoader(images, 32, num_workers=workers):
        with step():
            optimizer.zero_grad(); nn.functional.cross_entropy(net(x), y).backward(); optimizer.step()
        stamps.append(time.perf_counter())
    return 1e3 * (stamps[-1] - stamps[9]) / (len(stamps) - 10)
def empty(batches=2000, size=None):
    loader, best = DataLoader(range(batches * (size or 1)), size, collate_fn=id), 9
    for _ in range(8):
        began = time.perf_counter()
        for _ in loader:
            with step(): pass
        best = min(best, time.perf_counter() - began)
    return 1e6 * best / batches
class Stamps(Dataset):
    def __len__(self): return 400_000
    def __getitem__(self, i): return time.perf_counter()
def in_worker():
    span = lambda stamps: (stamps[-1] - stamps[0]) / len(stamps)
    return 1e6 * min(DataLoader(Stamps(), 4000, num_workers=1, collate_fn=span))
def starting(method, times):
    spans = []
    for _ in range(times):
        began = time.perf_counter()
        batches = iter(DataLoader(range(2), num_workers=2, multiprocessing_context=method))
        next(batches), next(batches), spans.append(time.perf_counter() - began), list(batches)
    return 1e3 * sorted(spans)[times // 2]
def ours():
    "Nanoseconds on a core, of our threads and our process."
    paths = [f"/proc/self/task/{t.native_id}" for t in threading.enumerate() if t.name.startswith("nbguard")]
    for child in psutil.Process().children():
        if "nbguard.probes" in str(child.cmdline()):
            paths += [f"/proc/{child.pid}/task/{thread.id}" for thread in child.threads()]
    return sum(int(open(path + "/schedstat").read().split()[0]) for path in paths)
def share(workers=2, size=10**5, seconds=8):
    for number, _ in enumerate(DataLoader(range(size), num_workers=workers)):
        time.sleep(0.005)
        if number == 200: began, before = time.perf_counter(), ours()
        if number > 200 and (spent := time.perf_counter() - began) > seconds: return (ours() - before) / spent / 1e7
def private():
    return max(DataLoader(range(40), num_workers=1, collate_fn=lambda _: psutil.Process().memory_full_info().uss / 2**20))
step = __import__("contextlib").nullcontext
"""
GUARD = "%%guarded_train\n"


def value(kernel: Kernel, source: str) -> Any:
    return ast.literal_eval(kernel.ok(source).result)


def pairs(kernel: Kernel, call: str, count: int) -> list[tuple[float, float]]:
    """Unguarded and guarded, in alternating order."""
    found = []
    for turn in range(count):
        readings = {magic: value(kernel, magic + call) for magic in ("", GUARD)[:: 1 if turn % 2 else -1]}
        found.append((readings[""], readings[GUARD]))
    return found


def compare(kernel: Kernel, name: str, call: str, count: int, unit: str, ratio: bool = False) -> None:
    found = pairs(kernel, call, count)
    name += f" (unguarded {statistics.median(plain for plain, _ in found):.3g} {unit})"
    show(name, [b / a if ratio else b - a for a, b in found], "x" if ratio else f"{unit} more")


def round_trip(kernel: Kernel) -> float:
    times = []
    for _ in range(60):
        began = time.perf_counter()
        kernel.ok("pass")
        times.append(1e3 * (time.perf_counter() - began))
    return statistics.median(times)


def loading(folder: Path) -> None:
    times, memory, companion = [], [], []
    for turn in range(5):
        (own := folder / str(turn)).mkdir()
        with contextlib.closing(Kernel(own, load=False, prelude="import time, torch")) as kernel:
            kernel.ok("list(torch.utils.data.DataLoader(range(9), num_workers=1));")
            process = psutil.Process(kernel.pid)
            before = process.memory_info().rss
            times.append(
                value(kernel, "t = time.perf_counter()\n%load_ext nbguard\n1e3 * (time.perf_counter() - t)")
            )
            kernel.ok(
                GUARD + "for _ in torch.utils.data.DataLoader(range(9), num_workers=1): time.sleep(0.2)"
            )
            memory.append((process.memory_info().rss - before) / 2**20)
            companion.append(process.children()[0].memory_info().rss / 2**20)
    show("%load_ext nbguard", times, "ms")
    show("kernel's memory, after a guarded cell", memory, "MiB more")
    show("companion's memory", companion, "MiB")


def run(folder: Path) -> None:
    compileall.compile_dir(Path(nbguard.__file__).parent, quiet=1)  # as an install does
    loading(folder)
    with contextlib.closing(Kernel(folder)) as kernel:
        kernel.ok(SETUP)
        for workers in (0, 2):
            compare(kernel, f"CNN step, {workers} workers", f"cnn({workers})", 11, "ms", ratio=True)
        compare(kernel, "empty loop, a batch", "empty()", 7, "µs")
        compare(kernel, "  at ten times the batches", "empty(20000)", 3, "µs")
        compare(kernel, "a sample, in a worker", "in_worker()", 5, "µs")
        compare(kernel, "starting 2 workers, fork", "starting('fork', 9)", 7, "ms", ratio=True)
        compare(kernel, "starting 2 workers, spawn", "starting('spawn', 1)", 5, "ms", ratio=True)
        compare(kernel, "a worker's own memory", "private()", 3, "MiB")
        added = []
        for _ in range(5):
            plain = round_trip(kernel)
            kernel.ok("%nbguard auto")
            added.append(round_trip(kernel) - plain)
            kernel.ok("%nbguard off")
        show("an empty cell under auto", added, "ms more")
        for name, call in {
            "2 workers": "share()",
            "20 workers": "share(20)",
            "ten times the dataset": "share(2, 10**6)",
        }.items():
            show(f"watchdog and companion, {name}", [value(kernel, GUARD + call)], "% of a core")
        kernel.ok("globals().update({f'v{n}': [n] for n in range(10 * len(globals()))})")
        cell = kernel.ok(GUARD + "share()")
        show("watchdog and companion, ten times the variables", [float(cell.result)], "% of a core")
        show(
            "  between cells",
            [value(kernel, "before = ours(); time.sleep(4); (ours() - before) / 4e7")],
            "% of a core",
        )
        show("the saved card", [len(json.dumps(cell.cards[-1], indent=1)) / 1000], "kB")
