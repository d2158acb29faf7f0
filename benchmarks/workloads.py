"""What the kernels run, and how to take turns between ways of running it."""

from __future__ import annotations

import ast
import compileall
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

import nbguard
from tests.kernel import Kernel

GUARD = "%%guarded_train\n"
EPOCHS = "for _ in range(6): cnn({workers})"
SETUP = """
import contextlib, gc, itertools, psutil, statistics
torch.set_num_threads(1)
net = nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(4608, 10))
optimizer = torch.optim.SGD(net.parameters(), 0.01)
images = TensorDataset(torch.randn(40 * 80, 1, 16, 16), torch.randint(10, (40 * 80,)))
step = contextlib.nullcontext
def cnn(workers):
    stamps = []
    for x, y in DataLoader(images, 40, num_workers=workers):
        with step():
            optimizer.zero_grad(); nn.functional.cross_entropy(net(x), y).backward(); optimizer.step()
        stamps.append(time.perf_counter())
    return 1e3 * (stamps[-1] - stamps[9]) / (len(stamps) - 10)
def empty(batches=20000):
    "Much fewer, and the front end, still reading the cell's first messages, slows the unguarded one."
    loop = iter(DataLoader(range(batches + 1), None, collate_fn=id))
    next(loop)
    began = time.perf_counter()
    for _ in loop: pass
    return 1e6 * (time.perf_counter() - began) / batches
def empty_in_blocks(blocks=20, batches=1000):
    "The median block leaves out what happens once in a cell, such as the watchdog's first assessment."
    loop, spans = iter(DataLoader(range(blocks * batches), None, collate_fn=id)), []
    for _ in range(blocks):
        began = time.perf_counter()
        for _ in itertools.islice(loop, batches): pass
        spans.append(time.perf_counter() - began)
    return 1e6 * statistics.median(spans) / batches
class Stamps(Dataset):
    def __len__(self): return 200_000
    def __getitem__(self, i): return time.perf_counter()
def in_worker():
    span = lambda stamps: (stamps[-1] - stamps[0]) / len(stamps)
    return 1e6 * statistics.median(DataLoader(Stamps(), 4000, num_workers=1, collate_fn=span))
def starting(method, epochs):
    "From iter() to a batch from each worker."
    spans, loader = [], DataLoader(range(2), num_workers=2, multiprocessing_context=method)
    for _ in range(epochs):
        began = time.perf_counter()
        batches = iter(loader)
        next(batches), next(batches), spans.append(time.perf_counter() - began), list(batches)
    return 1e3 * statistics.median(spans)
def trivial(n): return n + 1
def mapping(chunk=None, repeats=5):
    "From making the pool to leaving it."
    spans = []
    for _ in range(repeats):
        began = time.perf_counter()
        with multiprocessing.Pool(2) as pool: pool.map(trivial, range(100_000), chunk)
        spans.append(time.perf_counter() - began)
    return 1e3 * statistics.median(spans)
def mapping_only():
    with multiprocessing.Pool(2) as pool:
        spans = [-time.perf_counter() + (pool.map(trivial, range(100_000)) and time.perf_counter()) for _ in range(31)]
    return 1e3 * statistics.median(spans)
"""


def compile_as_an_install_does() -> None:
    compileall.compile_dir(Path(nbguard.__file__).parent, quiet=1)


def value(kernel: Kernel, source: str) -> Any:
    return ast.literal_eval(kernel.ok(source).result)


def cpu_time(kernel: Kernel, source: str, *helpers: int) -> float:
    """Seconds for the whole cell: of the kernel, its workers, its companion, and those other processes."""

    def so_far() -> float:
        roots = [psutil.Process(pid) for pid in (kernel.pid, *helpers)]
        if companion := kernel.companion:
            roots.append(companion)
        return sum(sum(each.cpu_times()[:4]) for root in roots for each in (root, *root.children(True)))

    before = so_far()
    kernel.ok(source)
    return so_far() - before


def in_turns(ways: dict[str, Callable[[], Any]], turns: int) -> dict[str, list[Any]]:
    """Each way once a turn, in a shuffled order, so that the machine's drift hits all alike."""
    dice = random.Random(0)
    readings: dict[str, list[Any]] = {name: [] for name in ways}
    for _ in range(turns):
        for name in dice.sample(list(ways), len(ways)):
            readings[name].append(ways[name]())
    return readings


def pairs(
    kernel: Kernel, call: str, turns: int, measure: Callable[[Kernel, str], Any] = value
) -> list[tuple[Any, Any]]:
    """With no guard and no record, and guarded."""
    kernel.ok("%config NbGuard.record_every_cell = False")
    ways = {"plain": lambda: measure(kernel, call), "guarded": lambda: measure(kernel, GUARD + call)}
    return list(zip(*in_turns(ways, turns).values(), strict=True))
