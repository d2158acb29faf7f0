"""The cost of one copy, beside torch.save and Ravex, and the time to resume late in a long epoch."""

from __future__ import annotations

import contextlib
import functools
import shutil
from pathlib import Path

from benchmarks.figures import show
from benchmarks.workloads import in_turns, value
from tests.kernel import Kernel

INTERVAL_S = 60
SETUP = """
import gc, psutil, statistics
torch.set_num_threads(1)
def build(megabytes):
    global model, optimizer
    model = nn.Sequential(nn.Linear(256, 256), *(nn.Linear(1000, 2500, bias=False).requires_grad_(False) for _ in range(megabytes // 10)))
    optimizer = torch.optim.SGD(model[0].parameters(), 1e-4)
def train(steps, save=None):
    stamps.append(time.perf_counter())
    for step, x in enumerate(DataLoader(range(steps), None)):
        if save and step == steps // 3: save()
        optimizer.zero_grad(), model[0](batch).square().mean().backward(), optimizer.step()
        stamps.append(time.perf_counter())
        if step == steps - 2: raise EOFError  # so that no last copy is taken
def measure(work):
    "The longest pause and all the time lost, in seconds, and the MiB added at the peak."
    global stamps
    stamps, before = [], psutil.Process().memory_info().rss
    open("/proc/self/clear_refs", "w").write("5")
    try: work()
    except EOFError: pass
    peak = int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) * 1024
    spans = [b - a for a, b in zip(stamps[2:], stamps[3:])]
    return max(spans), sum(spans) - len(spans) * statistics.median(spans), (peak - before) / 2**20
batch = torch.randn(1024, 256)
def ours(steps):
    from nbguard.checkpoint import writer
    with nbguard.guard(checkpoint=True), __import__("unittest.mock").mock.patch.object(writer, "_USUAL_S", 999):
        (keeper,) = [action._keeper for action in nbguard.run.current.guard._actions if action.name == "checkpointing"]
        train(steps, lambda: setattr(keeper, "wanted", "soon"))
def theirs(steps):
    import ravex
    @ravex.train_loop(checkpoint_every=steps * 2 // 3 - steps // 10, resume=False, backend="torch_save", checkpoint_on_exit=False)
    def run():
        global optimizer
        optimizer = torch.optim.SGD(model[0].parameters(), 1e-4)  # Ravex follows each in one run only
        ravex.track(model, optimizer), train(steps)
    try: run()
    finally: assert len([*__import__("pathlib").Path("checkpoints").glob("*.pt")]) == 1
"""
WAYS = {
    "no copy": "lambda: train({steps})",
    "nbguard": "lambda: ours({steps})",
    "torch.save": "lambda: train({steps}, lambda: torch.save(model.state_dict(), 'plain.pt'))",
    "Ravex": "lambda: theirs({steps})",
}
LONG = """%%guarded_train --resume --checkpoint-every 0.2
for step, (x,) in enumerate(DataLoader(TensorDataset(torch.randn(320_000, 8)), 32, True)):
    os.environ.setdefault('REACHED', str((time.perf_counter(), step)))  # a variable would be restored
    small(x).sum().backward()
    if step == 9_999: raise EOFError
"""


def _once(kernel: Kernel, work: str) -> tuple[float, float, float]:
    for name in ("nbguard-checkpoints", "checkpoints"):
        shutil.rmtree(kernel.folder / name, ignore_errors=True)
    return value(kernel, f"measure({work})")


def run(folder: Path) -> None:
    with contextlib.closing(Kernel(folder)) as kernel:
        kernel.ok(SETUP)
        ways = {
            name: way
            for name, way in WAYS.items()
            if name != "Ravex" or kernel.run("import ravex").status == "ok"
        }
        for megabytes, steps in ((100, 300), (1000, 1200)):
            kernel.ok(f"build({megabytes})")
            calls = {
                name: functools.partial(_once, kernel, way.format(steps=steps)) for name, way in ways.items()
            }
            for name, readings in in_turns(calls, 3).items():
                pauses, lost, memory = map(list, zip(*readings, strict=True))
                show(f"{megabytes} MB, {name}: the pause", pauses, "s")
                show(
                    f"  the slowdown, at one copy in {INTERVAL_S} s",
                    [1 + each / INTERVAL_S for each in lost],
                    "x",
                )
                show("  the memory added", memory, "MiB")
        kernel.ok("small = nn.Linear(8, 1)"), kernel.run(LONG)
        kernel.ok("del os.environ['REACHED']; began = time.perf_counter()"), kernel.run(LONG)
        seconds, step = value(kernel, "at, step = eval(os.environ['REACHED']); at - began, step")
        show(f"resuming at batch {step:,} of 10,000", [seconds], "s")
