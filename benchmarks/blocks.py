"""What a guard costs a CNN's training, measured finely enough to tell 1.00x from 1.01x.

The machine's speed drifts, so one guarded cell trains in short blocks that take turns: with nbguard's
wrappers on torch, and with torch's own functions put back. That gives the cost in the training's own thread.
The other threads run in both kinds of block, so their time is read in a run of its own, and added as if it
all held the training up. Last, a new guard for each block shows what the start of a cell costs.
"""

from __future__ import annotations

import ast
import contextlib
from pathlib import Path

from benchmarks.figures import show
from benchmarks.workloads import GUARD, SETUP, value
from tests.kernel import Kernel

ROUNDS = 200
NEW_GUARDS = 100
BLOCKS = """
import pkgutil, random
from nbguard.hooks import registry
from nbguard.hooks.wrapping import Wrap
images = TensorDataset(*(torch.cat([each] * 4) for each in images.tensors))
def places():
    for hook in vars(registry).values():
        for place in hook.places if isinstance(hook, Wrap) else ():
            module, _, path = place.partition(":")
            owner, _, name = path.rpartition(".")
            if module.startswith("torch") and module in sys.modules:
                with contextlib.suppress(AttributeError):
                    yield pkgutil.resolve_name(f"{module}:{owner}"), name
def functions():
    return {(owner, name): vars(owner)[name] for owner, name in places() if name in vars(owner)}
def use(chosen):
    for (owner, name), function in chosen.items():
        setattr(owner, name, function)
plain = functions()
def take_turns(first, second, rounds, steps=5):
    "For each pass over the data, the time of its blocks with the second functions, over that with the first."
    ratios, wrapped = [], functions()
    for epoch in range(rounds):
        spent, order = [0, 0], random.sample([0, 1], 2) * 8
        for number, (x, y) in enumerate(DataLoader(images, 40)):
            block, step = divmod(number, steps)
            if step == 0:
                if block:
                    spent[order[block - 1]] += time.thread_time() - began
                if block == len(order):
                    break
                use([first, second][order[block]])
                began = time.thread_time()
            optimizer.zero_grad(); nn.functional.cross_entropy(net(x), y).backward(); optimizer.step()
        use(wrapped)
        ratios.append(spent[1] / spent[0])
    return ratios
def other_threads(seconds):
    "Their share of the training thread's time, after the watchdog's first few seconds."
    for warming_up in (True, False):
        own, everyone, until = time.thread_time(), time.process_time(), time.monotonic() + (4 if warming_up else seconds)
        while time.monotonic() < until:
            cnn(0)
    return (time.process_time() - everyone) / (time.thread_time() - own) - 1
def first_steps(steps=36, warm_up=6):
    for number, (x, y) in enumerate(DataLoader(images, 40)):
        if number == warm_up:
            began = time.thread_time()
        optimizer.zero_grad(); nn.functional.cross_entropy(net(x), y).backward(); optimizer.step()
        if number == steps:
            return time.thread_time() - began
def with_a_new_guard():
    spent = {}
    for way in random.sample([nbguard.guard, contextlib.nullcontext], 2):
        with way():
            spent[way] = first_steps()
    return spent[nbguard.guard] / spent[contextlib.nullcontext]
"""


def ratios(kernel: Kernel, source: str) -> list[float]:
    cell = kernel.start(source).wait(limit=900)
    assert cell.status == "ok", cell.error
    assert not (cell.cards and cell.report["notices"]), cell.report["notices"]
    return list(ast.literal_eval(cell.result))


def run(folder: Path) -> None:
    with contextlib.closing(Kernel(folder)) as kernel:
        kernel.ok(SETUP + "\n%config NbGuard.record_every_cell = False")
        kernel.ok(GUARD + "cnn(0)")
        kernel.ok(BLOCKS)
        same = ratios(kernel, f"take_turns(plain, plain, {ROUNDS // 2})")
        show("the method's own error: no guard on either side", same, "x")
        guarded = ratios(kernel, GUARD + f"take_turns(plain, functions(), {ROUNDS})")
        own = show("the training's thread, guarded", guarded, "x")
        others = value(kernel, GUARD + "other_threads(20)") - value(kernel, "other_threads(10)")
        show("the other threads", [100 * others], "%")
        show("in all", [own + others], "x")
        new = [value(kernel, "with_a_new_guard()") for _ in range(NEW_GUARDS)]
        show("the training's thread, in the first 0.2 s of a guard", new, "x")
