"""A notebook whose every run is a new process, which can be killed at a step."""

import importlib.util
import signal
import textwrap
from dataclasses import dataclass

import pytest

from tests.kernels.checkpoint.generated import bookkeeping
from tests.kernels.checkpoint.generated.runner import MAGIC

PRELUDE = """
import collections, copy, dataclasses, datetime, functools, itertools, os, pathlib, random, time
import numpy as np, torch
from torch import nn
from torch.utils.data import *
from bookkeeping import summary, tick
def seed(number):
    torch.manual_seed(number), np.random.seed(number), random.seed(number)
"""
SETUP = """
seed(0)
EPOCHS = 4
data = TensorDataset(torch.randn(40, 4), torch.randn(40, 1))
loader = DataLoader(data, batch_size=8, shuffle=True)
model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
opt = torch.optim.Adam(model.parameters(), lr=0.01)
def step(x, y):
    opt.zero_grad()
    loss = nn.functional.mse_loss(model(x), y)
    loss.backward()
    opt.step()
    tick()
    return loss.item()
"""
TRAIN = """
history = []
for epoch in range(EPOCHS):
    for x, y in loader:
        history.append(step(x, y))
"""
RESULT = "print(summary(model=model, history=history))"
UNSEEDED = SETUP.replace("seed(0)", "").replace(
    "torch.randn(40, 4), torch.randn(40, 1)", "torch.eye(40, 4), torch.ones(40, 1)"
)
_OPTIONAL = ("pandas", "sklearn", "PIL", "matplotlib")


def edited(text, old, new):
    assert old in text
    return text.replace(old, new)


@dataclass
class Outcome:
    printed: str
    steps: int
    error: str
    report: dict | None
    log: str

    @property
    def checkpoint(self):
        return self.report["checkpoint"]

    @property
    def notes(self):
        return " ".join(self.checkpoint["notes"])

    @property
    def codes(self):
        return [finding["code"] for finding in self.report["findings"]]


class Notebook:
    def __init__(self, servers, folder):
        self._servers = servers
        self.folder = folder
        bookkeeping.install(folder)

    def files(self, pattern="*.safetensors"):
        return sorted(self.folder.glob(f"nbguard-checkpoints/*/*/{pattern}"))

    @property
    def runs(self):
        return [path.parent for path in self.files("run.json")]

    def _run(self, server, cells, env=None):
        for name in _OPTIONAL:
            if any(name in cell for cell in cells) and not importlib.util.find_spec(name):
                pytest.skip(f"needs {name}")
        run = self._servers[server].run(self.folder, [textwrap.dedent(cell) for cell in cells], env)
        return run, Outcome(run.printed, bookkeeping.take_steps(self.folder), run.error, run.report, run.log)

    def _cells(self, setup, train, result, magic):
        return ["%load_ext nbguard", PRELUDE, setup, f"{magic}\n{textwrap.dedent(train)}", result]

    def plain(self, setup=SETUP, train=TRAIN, result=RESULT):
        outcome = self._run(0, [PRELUDE, setup, train, result])[1]
        assert not outcome.error, outcome.log
        return outcome

    def kill(self, setup=SETUP, train=TRAIN, at=13, magic=MAGIC, env=None):
        """Gives the caveats of the first copy."""
        death = {bookkeeping.COPY_AT: str(at), bookkeeping.KILL_AT: str(at)}
        run, outcome = self._run(0, self._cells(setup, train, "", magic), death | (env or {}))
        assert run.exit_code == -signal.SIGKILL, f"{outcome.error}\n{outcome.log}"
        caveats = bookkeeping.first_caveats(self.folder)
        assert caveats is not None, f"it made no copy\n{outcome.log}"
        (self.folder / bookkeeping.FIRST_COPY).unlink()
        return " ".join(caveats)

    def attempt(self, setup=SETUP, train=TRAIN, result=RESULT, magic=MAGIC, env=None, server=1):
        return self._run(server, self._cells(setup, train, result, magic), env)[1]

    def run(self, *args, **kwargs):
        outcome = self.attempt(*args, **kwargs)
        assert not outcome.error, outcome.log
        assert outcome.report["notices"] == []
        return outcome

    def finish(self, *args, **kwargs):
        """As `run`, in the process that a killed run would have had."""
        return self.run(*args, server=0, **kwargs)
