"""The cost of checkpoints beside torch.save and Ravex: a step, a copy, a frozen base, and growth."""

from __future__ import annotations

import contextlib
import functools
import shutil
from collections.abc import Callable
from pathlib import Path

from benchmarks.figures import show
from benchmarks.workloads import in_turns, value
from tests.kernel import Kernel

INTERVAL_S = 60
# What the benchmark itself counts is kept in a library's module, where no copy looks.
SETUP = """
import gc, psutil, statistics
torch.set_num_threads(1)
def build(trained, frozen=0):
    "Megabytes. The optimizer holds all that is trained, though each step uses only the first layer."
    global model, optimizer
    model = optimizer = None
    gc.collect()
    layers = [nn.Linear(1000, 2500, bias=False).requires_grad_(at < trained // 10) for at in range((trained + frozen) // 10)]
    model = nn.Sequential(nn.Linear(256, 256), *layers)
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 1e-4)
def train(steps, save=None):
    for step, x in enumerate(DataLoader(range(steps), None)):
        if save and step == steps // 3: save()
        optimizer.zero_grad(), model[0](batch).square().mean().backward(), optimizer.step()
        statistics.stamps.append(time.perf_counter())
        if step == steps - 2: raise EOFError  # so that no last copy is taken
def measure(work):
    "The longest pause, all the time lost, the time to the first step, and the MiB added at the peak."
    statistics.stamps, before = [], psutil.Process().memory_info().rss
    open("/proc/self/clear_refs", "w").write("5")
    began = time.perf_counter()
    try: work()
    except EOFError: pass
    stamps = statistics.stamps
    spans = [b - a for a, b in zip(stamps[1:], stamps[2:])]
    return max(spans), sum(spans) - len(spans) * statistics.median(spans), stamps[0] - began, (statistics.peak - before) / 2**20
def note_peak():
    statistics.peak = int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) * 1024
def noting(steps, save=None):
    try: train(steps, save)
    finally: note_peak()
batch = torch.randn(1024, 256)
def ours(steps):
    with nbguard.guard(checkpoint=True, checkpoint_every=9999):
        noting(steps, lambda: setattr(nbguard.run.current.guard.scene.tap.after_backward.__self__.context.writer, "due_at", 0))
def theirs(steps):
    import ravex
    @ravex.train_loop(checkpoint_every=steps * 2 // 3 - steps // 10, resume=False, backend="torch_save", checkpoint_on_exit=False)
    def run():
        global optimizer
        optimizer = torch.optim.SGD(optimizer.param_groups[0]["params"], 1e-4)  # Ravex follows each in one run only
        ravex.track(model, optimizer), noting(steps)
    try: run()
    finally: assert len([*__import__("pathlib").Path("checkpoints").glob("*.pt")]) == 1
"""
WAYS = {
    "no copy": "lambda: noting({steps})",
    "nbguard": "lambda: ours({steps})",
    "torch.save": "lambda: noting({steps}, lambda: torch.save(model.state_dict(), 'plain.pt'))",
    "Ravex": "lambda: theirs({steps})",
}
# Each step does next to nothing, so that what is added to it can be seen.
STEP_SETUP = """
class Nothing:
    def backward(self): pass
nothing, weight = Nothing(), torch.ones((), requires_grad=True)
rows = DataLoader(range(5000), None, shuffle=True)
def step(): nothing.backward()
def flat():
    for at in range(20_000): step()
def epochs():
    for epoch in range(4):
        for row in rows: step()
def micro_steps():
    for at in range(20_000):
        for part in range(2): step()
def with_backward():
    for at in range(20_000): weight.backward()
def per_step(loop, **options):
    with nbguard.guard(**options):
        began = time.perf_counter()
        loop()
        return (time.perf_counter() - began) / 20_000 * 1e6
"""
GROWTH = {
    "variables": "globals().update({{f'more{{at}}': [at, str(at)] for at in range({times} * 2_000)}})",
    "history": "more = []\ndef noting(steps, save):\n    try: train(steps, lambda: (more.extend(statistics.log), save()))\n    finally: note_peak(); more.clear()\nstatistics.log = [at / 7 for at in range({times} * 100_000)]",
    "data": "more = [f'photos/{{at}}.jpg' for at in range({times} * 200_000)], torch.ones({times} * 25_000_000)",
}
LONG = """%%guarded_train --resume --checkpoint-every 0.2
for step, (x,) in enumerate(DataLoader(points, 32, True)):
    os.environ.setdefault('REACHED', str((time.perf_counter(), step)))  # a variable would be restored
    small(x).sum().backward()
    if step == 9_999: raise EOFError
"""


def _once(kernel: Kernel, work: str) -> tuple[float, ...]:
    for name in ("nbguard-checkpoints", "checkpoints"):
        shutil.rmtree(kernel.folder / name, ignore_errors=True)
    figures = value(kernel, f"measure({work})")
    assert "ours" not in work or list(kernel.folder.glob("nbguard-checkpoints/*/*/*.safetensors"))
    return figures


def _show(title: str, readings: list[tuple[float, ...]]) -> None:
    pauses, lost, starts, memory = map(list, zip(*readings, strict=True))
    show(f"{title}: the pause", pauses, "s")
    show(f"  the slowdown, at one copy in {INTERVAL_S} s", [1 + each / INTERVAL_S for each in lost], "x")
    show("  the time to the first step", starts, "s")
    show("  the memory added", memory, "MiB")


def _steps(kernel: Kernel) -> None:
    kernel.ok(STEP_SETUP)
    for loop in ("flat", "epochs", "micro_steps", "with_backward"):
        calls = {
            "on": functools.partial(value, kernel, f"per_step({loop}, checkpoint=True)"),
            "off": functools.partial(value, kernel, f"per_step({loop})"),
        }
        readings = in_turns(calls, 9)
        show(
            f"added to a step between copies, {loop}",
            [on - off for on, off in zip(readings["on"], readings["off"], strict=True)],
            "µs",
        )


def _copies(kernel: Kernel) -> None:
    has_ravex = kernel.run("import ravex").status == "ok"
    ways = {name: way for name, way in WAYS.items() if name != "Ravex" or has_ravex}
    for trained, frozen, steps in ((100, 0, 300), (1000, 0, 1200), (10, 2000, 1200)):
        kernel.ok(f"build({trained}, {frozen})")
        calls = {
            name: functools.partial(_once, kernel, way.format(steps=steps)) for name, way in ways.items()
        }
        for name, readings in in_turns(calls, 3).items():
            _show(f"{trained} MB trained, {frozen} MB frozen, {name}", readings)


def _growth(name: str, times: int, kernel: Kernel) -> None:
    kernel.ok("build(10)")
    kernel.ok(GROWTH[name].format(times=times))
    _show(f"{times} times the {name}", [_once(kernel, "lambda: ours(300)") for _ in range(3)])


def _late_resume(kernel: Kernel) -> None:
    kernel.ok("small, points = nn.Linear(8, 1), TensorDataset(torch.randn(320_000, 8))")
    kernel.run(LONG)
    kernel.ok("del os.environ['REACHED']; began = time.perf_counter()")
    kernel.run(LONG)
    seconds, step = value(kernel, "at, step = eval(os.environ['REACHED']); at - began, step")
    show(f"resuming at batch {step:,} of 10,000", [seconds], "s")


def run(folder: Path) -> None:
    parts: list[Callable[[Kernel], None]] = [_steps, _copies, _late_resume]
    parts += [functools.partial(_growth, name, times) for name in GROWTH for times in (1, 10)]
    for part in parts:
        with contextlib.closing(Kernel(folder)) as kernel:
            kernel.ok(SETUP)
            part(kernel)
