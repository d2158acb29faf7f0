"""Give one call of a library's trainer checkpoints, through the trainer's own way of saving and resuming.

nbguard treats the call as one training loop: it chooses the saved run, and says when to save.
"""

from __future__ import annotations

import abc
import functools
import inspect
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from nbguard.checkpoint import weights
from nbguard.checkpoint.errors import AFRESH, CheckpointError
from nbguard.checkpoint.identity.inputs import Today
from nbguard.checkpoint.identity.leftovers import history
from nbguard.checkpoint.keeper import Keeper
from nbguard.checkpoint.matching import Match
from nbguard.checkpoint.position import hook
from nbguard.checkpoint.position.levels import Position
from nbguard.checkpoint.position.sites import Site
from nbguard.checkpoint.resumption import Resumption
from nbguard.checkpoint.saver import Saver
from nbguard.checkpoint.state import scopes, tensors
from nbguard.checkpoint.status import Caveat, Note

_SCOPE = "trainer"


class TrainerDriver(abc.ABC):
    """What the drivers of all libraries share. In each method, `stock` is the library's `fit` or `train`."""

    name = ""  # of the library, for people
    own_argument = ""  # by which the user asks the trainer itself to resume
    caveat = ""  # tells the user what this library does not restore

    def __init__(self, keeper: Keeper, trainer: Any, arguments: inspect.BoundArguments) -> None:
        self.keeper = keeper
        self.context = keeper.context
        self.trainer = trainer
        self.arguments = arguments
        self.saver: Saver | None = None
        self.resumption = Resumption(keeper.context)
        self.saved: Path | None = None  # the trainer's checkpoint to go on from
        self.was_over = False  # the saved run had finished this training
        self.saved_result = ""  # JSON of its result, if so

    @abc.abstractmethod
    def has_ranks(self) -> bool: ...

    @abc.abstractmethod
    def inputs(self) -> dict[str, Any]:
        """Return all that the training reads: the model, the data and the trainer's settings."""

    @abc.abstractmethod
    def call(self, stock: Any) -> Any:
        """Run the trainer, with a callback that calls `save` whenever `is_due`."""

    @abc.abstractmethod
    def write(self, path: Path) -> None:
        """Have the trainer write its own checkpoint to that path."""

    def length_names(self, today: Today) -> tuple[str, ...]:
        """Return the names of the inputs that only say how long it trains."""
        return ()

    def run(self, stock: Any) -> Any:
        """Make the user's call, with checkpoints where that is possible, and return its result."""
        __tracebackhide__ = True
        keeper = self.keeper
        context = self.context
        if self.has_ranks():
            keeper.refuse_ranks()
        elif self.arguments.arguments.get(self.own_argument):
            context.status.note(
                Note.START,
                f"You gave {self.own_argument}, so {self.name} resumes by itself, "
                "and nbguard keeps no checkpoint.",
            )
        else:
            context.attempt(self._begin)
        keeper.is_in_a_trainer = True
        failed = True
        try:
            result = self.call(stock) if self.saver else stock(*self.arguments.args, **self.arguments.kwargs)
            failed = False
            return result
        finally:
            keeper.is_in_a_trainer = False
            context.attempt(functools.partial(self._end, failed))

    def _begin(self) -> None:
        lineage = self.keeper.lineage
        inputs = self.inputs()
        site = Site(self.name, header=self.name, title=f"{self.name}'s training", reads=tuple(inputs))
        occurrence = self.keeper.loops.count_outermost(site.key)
        self.keeper.plan.site_keys.add(site.key)
        self._extra: scopes.Scopes = {_SCOPE: scopes.Scope(inputs)}
        today = lineage.look(site, self._extra)
        self._describe(today)
        match = lineage.match(today, occurrence)
        if match and match.entry.file:
            self._take(match)
        self.saver, self.resumption = lineage.prepare(today, occurrence, match, self._describe)
        self.was_over = bool(self.saved) and self.resumption.way_back[0].exit is not None

    def _describe(self, today: Today) -> None:
        """Add which weights are trained, since the optimizer does not exist yet, and what sets the length."""
        today.inputs.optimized = {today.walk.numbers[id(each)] for each in today.trained_weights()}
        today.inputs.site = replace(today.inputs.site, length_names=self.length_names(today))

    def _take(self, match: Match) -> None:
        self.saved = match.run.path(match.entry.own)
        self.saved_result = match.copy.facts.result
        if not match.entry.own or not self.saved.exists():
            raise CheckpointError(f"The run {match.run.name} has no checkpoint of {self.name}'s. {AFRESH}")

    def arrive(self) -> None:
        """Set the saved random state, and tell the card."""
        if self.resumption.way_back:
            self.resumption.arrive()
            self.resumption = Resumption(self.context)  # which lets go of all that the old one held
            self.context.status.caveat(Caveat.TRAINER, self.caveat)

    def is_due(self) -> bool:
        context = self.context
        return time.monotonic() >= context.due_at and bool(
            context.is_urgent or context.halt or not context.check
        )

    def save(self, place: str, is_exact: bool, is_end: bool = False, result: str = "") -> None:
        """Take a checkpoint. Unless `is_exact`, a run that resumes from it is known to get other losses."""
        __tracebackhide__ = True
        context = self.context
        halt = None if is_end else context.ready_halt()
        with context.undisturbed():
            context.attempt(functools.partial(self._save, place, is_exact, is_end, result))
        if halt:
            halt.carry_out()

    def _save(self, place: str, is_exact: bool, is_end: bool, result: str) -> None:
        context = self.context
        assert self.saver is not None
        context.is_urgent = False
        if not is_end:
            context.status.caveat(Caveat.TRAINER, self.caveat)
        trained = [tensors.plain(each) for each in self._weights() if tensors.has_plain_values(each)]
        running = scopes.running(context.cell.namespace) | self._extra
        facts = replace(
            context.facts(place), result=result, is_on_a_gpu=not all(each.is_cpu for each in trained)
        )
        position = Position(self.name, exit=hook.EXHAUSTED if is_end else None)
        self.saver.save_own(running, facts, position, trained, self.write)
        if not is_exact:
            context.losses.open = {}

    def _weights(self) -> list[Any]:
        model = self._extra[_SCOPE].variables["model"]
        return [each for each in weights.weights_of(model).values() if tensors.is_trainable(each)]

    def _end(self, failed: bool) -> None:
        if self.saver:
            if not failed:
                history.note_trained(self._weights(), self.saver.entry.id)
            self.context.stop_watching_losses()
            self.keeper.lineage.end_stage(self.saver.entry, failed)


def module_of(stock: Any) -> Any:
    """Return the library's module that defines `fit` or `train`, whatever wrappers are around that."""
    return sys.modules[inspect.unwrap(stock).__module__]


def place_in_words(step: int, epoch: int, batch: int | None) -> str:
    """Describe a place in the training. Epoch and batch count from 1. With no batch, the epoch is over."""
    if batch is None:
        return f"step {step:,} (end of epoch {epoch:,})"
    return f"step {step:,} (epoch {epoch:,}, batch {batch:,})"
