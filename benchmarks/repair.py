"""Definitions sent by value against imported ones, and the time that a recovery takes."""

from __future__ import annotations

import ast
import contextlib
from pathlib import Path

from benchmarks.figures import show
from tests.kernel import Kernel

DATASET = """
import zlib, numpy as np, torch
SIDE = 320
class Pictures(torch.utils.data.Dataset):
    def __init__(self):
        self.packed = zlib.compress(np.random.default_rng(0).integers(0, 16, 3 * SIDE**2, np.uint8).tobytes())
    def __len__(self): return 1600
    def __getitem__(self, i):
        pixels = np.frombuffer(zlib.decompress(self.packed), np.uint8).reshape(3, SIDE, SIDE)
        return torch.from_numpy(pixels[:, ::5, ::5] / np.float32(255))
"""
THROUGHPUT = """%%guarded_train
options = dict(num_workers=2, multiprocessing_context="spawn") if {workers} else dict()
stamps = [time.perf_counter() for _ in DataLoader({dataset}(), 8, **options)]
8 * (len(stamps) - 21) / (stamps[-1] - stamps[20])
"""
RECOVERY = """
from nbguard.loader.repair.replace import Replacer
order, ordered = Replacer.order, []
Replacer.order = lambda self, room: (ordered.append(time.perf_counter()), order(self, room))
def crash():
    if not os.path.exists("crashed"):
        open("crashed", "w").close()
        os.abort()
    return 0
def recover(method):
    loader = DataLoader(Rows(crash), num_workers=2, multiprocessing_context=method)
    stamps = [time.perf_counter() for _ in loader]
    os.remove("crashed")
    return stamps[21] - ordered[-1]
"""


def run(folder: Path) -> None:
    with contextlib.closing(Kernel(folder)) as kernel:
        kernel.write("pictures.py", DATASET)
        kernel.ok(DATASET + "import pictures")
        cases = {
            "imported": ("pictures.Pictures", 2),
            "from a cell": ("Pictures", 2),
            "no workers": ("Pictures", 0),
        }
        rates: dict[str, list[float]] = {name: [] for name in cases}
        for turn in range(9):
            for name in list(cases)[:: 1 if turn % 2 else -1]:
                source = THROUGHPUT.format(dataset=cases[name][0], workers=cases[name][1])
                rates[name].append(float(kernel.ok(source).result))
        for name, values in rates.items():
            show(f"decoding under spawn, {name}", values, "samples/s")
        show(
            "  from a cell over imported",
            [a / b for a, b in zip(rates["from a cell"], rates["imported"], strict=True)],
            "x",
        )
        kernel.ok(RECOVERY)
        for method in ("fork", "spawn"):
            cell = kernel.ok(f"%%guarded_train --recover\n[recover({method!r}) for _ in range(5)]")
            show(f"detected crash to that batch, {method}", ast.literal_eval(cell.result), "s")
