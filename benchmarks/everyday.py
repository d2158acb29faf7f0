"""What the check of the loss adds to a step, and a scan's speed and memory beside a plain epoch's."""

from __future__ import annotations

import contextlib
from pathlib import Path

from benchmarks.figures import show
from benchmarks.overhead import compare
from benchmarks.workloads import SETUP, in_turns, value
from tests.kernel import Kernel

WORK = """
import zlib
from unittest import mock
def checking(steps=20_000):
    "With the engine left out, whose own 10 µs vary by more than is being measured."
    loss = torch.ones((), requires_grad=True)
    with mock.patch("torch.autograd._engine_run_backward", lambda *args, **kwargs: None):
        began = time.perf_counter()
        for _ in range(steps): loss.backward()
        return 1e6 * (time.perf_counter() - began) / steps
packed = zlib.compress(np.random.randint(16, size=3 * 128 * 128, dtype="uint8").tobytes())
class Photos(Dataset):
    def __len__(self): return 4000
    def __getitem__(self, i):
        return torch.frombuffer(bytearray(zlib.decompress(packed)), dtype=torch.uint8).view(3, 128, 128) / 255, i
loaders = {"photos": DataLoader(Photos(), 32, num_workers=2), "rows": DataLoader(TensorDataset(torch.randn(50_000, 20), torch.ones(50_000)), 32, num_workers=2)}
def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
epoch = lambda name: seconds(lambda: sum(1 for _ in loaders[name]))
scan = lambda name: seconds(lambda: get_ipython().run_line_magic("nbguard", f"scan loaders[{name!r}]"))
def peak(size):
    import tracemalloc
    loaders["range"] = DataLoader(range(size), num_workers=2)
    tracemalloc.start(), scan("range")
    return tracemalloc.get_traced_memory()[1] / 1024, tracemalloc.stop()
"""


def run(folder: Path) -> None:
    with contextlib.closing(Kernel(folder)) as kernel:
        kernel.ok(SETUP + WORK)
        compare(kernel, "the check of a loss", "checking()", 20, "µs")
        for name in ("photos", "rows"):
            ways = {way: lambda call=f"{way}({name!r})": value(kernel, call) for way in ("epoch", "scan")}
            ratios = [epoch / scan for epoch, scan in zip(*in_turns(ways, 5).values(), strict=True)]
            show(f"a scan's throughput over an epoch's, {name}", ratios, "x")
        for size in (10**4, 10**5):
            show(f"the kernel's peak in a scan of {size:,}", [value(kernel, f"peak({size})")[0]], "KiB")
