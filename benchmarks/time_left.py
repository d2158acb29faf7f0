"""How far the card's time left is from the truth, in real runs of about 40 s, from a tenth of the run on."""

from __future__ import annotations

import contextlib
from pathlib import Path

from benchmarks.figures import show
from benchmarks.workloads import GUARD, SETUP
from tests.kernel import Kernel

STEP = "optimizer.zero_grad(); nn.functional.cross_entropy(net(x), y).backward(); optimizer.step()"
RUNS = {
    "a CNN, with an evaluation in each epoch": f"""
for epoch in range(70):
    for x, y in DataLoader(images, 40):
        {STEP}
    with torch.no_grad():
        for x, y in DataLoader(images, 40):
            net(x)
""",
    "a CNN, in one loop over steps": f"""
x, y = images[:40]
for number in range(8000):
    {STEP}
""",
}
_ROUNDING_MATTERS_S = 10  # with less left, the card's rounding is most of the error


def run(folder: Path) -> None:
    with contextlib.closing(Kernel(folder)) as kernel:
        kernel.ok(SETUP)
        for name, source in RUNS.items():
            *running, last = kernel.start(GUARD + source).wait(limit=600).reports
            errors = []
            for report in running:
                truth = last["elapsed"] - report["elapsed"]
                if report["elapsed"] >= last["elapsed"] / 10 and truth >= _ROUNDING_MATTERS_S:
                    errors.append(100 * abs(report["progress"]["left"]["seconds"] / truth - 1))
            show(name, errors, "% off")
            show("  at worst", [max(errors)], "% off")
