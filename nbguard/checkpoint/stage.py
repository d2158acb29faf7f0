"""A stage, which is one outermost training loop, while it runs. It decides when to save.

A *copy* is a checkpoint, and is taken between two turns (iterations) of a loop. A *mark* is a snapshot of the
small state, without weights, which an inner loop needs if a copy is to be taken inside it.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

from nbguard.checkpoint.context import Context
from nbguard.checkpoint.identity.leftovers import history
from nbguard.checkpoint.position import iterators
from nbguard.checkpoint.position.iterators import Draws
from nbguard.checkpoint.position.levels import Level, Position
from nbguard.checkpoint.resumption import Resumption
from nbguard.checkpoint.saver import Saver
from nbguard.checkpoint.state import baseline, changes, converters, scopes, tensors
from nbguard.checkpoint.state.nodes import Graph, Kind
from nbguard.checkpoint.state.paths import path_to
from nbguard.checkpoint.state.walk import Walk
from nbguard.checkpoint.storage.runs import StageEntry

# An inner loop gets marks, so that an interrupt need not wait for its end, if it lasts at least
# `_LONG_S` seconds and `_TIMES_A_MARK` times as long as a mark takes.
_LONG_S = 1.0
_TIMES_A_MARK = 100
_MOST_GENERATORS = 8  # random generators that are watched while an item is fetched
_LARGEST_TEMPORARY = 2**23  # bytes. A larger activation is left out of a copy


class Stage:
    def __init__(
        self,
        context: Context,
        saver: Saver,
        resumption: Resumption,
        on_end: Callable[[StageEntry, bool], None],
    ) -> None:
        self.resumption = resumption
        self.saver = saver
        self._context = context
        self._on_end = on_end
        self._steps_before = context.steps_here
        self._was_resumed = bool(resumption.way_back)
        # the saved run had finished this stage
        self._was_over = self._was_resumed and resumption.way_back[0].exit is not None
        self._mark_cost = 0.0
        self._generators: dict[str, Any] = {}

    @property
    def way_back(self) -> list[Position]:
        """The saved positions of the loops, until the resume has reached them. Otherwise it is empty."""
        return self.resumption.way_back

    @property
    def due_at(self) -> float:
        return self._context.due_at

    @property
    def shortest_marked_s(self) -> float:
        """The seconds that an inner loop must last to get marks."""
        interval = self._context.writer.interval(0)
        if interval < _LONG_S:
            return interval / 2
        return max(_LONG_S, self._mark_cost * _TIMES_A_MARK)

    def _scopes(self) -> scopes.Scopes:
        return scopes.running(self._context.cell.namespace)

    def mark(self, with_logs: bool = False) -> Graph | None:
        """Return a mark of the state now, or None if checkpointing is off.

        `with_logs` takes in new lists of numbers too, however long they are.
        """
        graph = self._context.attempt(functools.partial(self._mark, with_logs))
        if graph is None and self.way_back:
            self.resumption.lose_the_way("nbguard failed before it reached the saved step")
        return graph

    def _mark(self, with_logs: bool) -> Graph:
        began = time.monotonic()
        with self._context.undisturbed():
            walk = changes.mark(self.saver.baseline, self._scopes(), with_logs)
        self._generators = _generators_in(walk)
        self._mark_cost = time.monotonic() - began
        return walk.graph

    def new_draws(self) -> Draws:
        return Draws(self._generators)

    def look_into(self, level: Level, items: Iterator[Any]) -> None:
        """Note what the loop's iterator is made of. Call this after its first fetch."""
        level.parts = self._context.attempt(functools.partial(iterators.parts_of, items)) or iterators.Parts()
        level.total = level.parts.batches
        if level.draws:
            level.draws.is_logged = level.parts.has_own_state

    def arrive(self) -> None:
        self.resumption.arrive()
        self.resumption = Resumption(self._context)  # which lets go of all that the old one held

    @property
    def _has_trained(self) -> bool:
        return self._context.steps_here > self._steps_before

    def at_boundary(self, path: list[Level]) -> None:
        """Take the copy that is due, between two turns, unless this is a bad moment for it."""
        __tracebackhide__ = True
        context = self._context
        halt = context.ready_halt()
        at_once = context.is_urgent or halt is not None
        is_at_the_start = len(path) == 1 and not path[0].count
        if at_once or not (context.writer.is_busy or context.check or is_at_the_start):
            context.attempt(functools.partial(self._save, path, at_once))
            if not context.is_urgent:
                context.await_interrupt()
            if halt:
                halt.carry_out()

    def _save(self, path: list[Level], at_once: bool) -> None:
        with self._context.undisturbed():
            self._context.is_urgent = False
            running = self._scopes()
            if self._has_trained or self._has_changed_weights(running):
                _leave_out_activations(running, path[-1])
                self.saver.save(running, path, at_once)
            else:
                self._context.writer.due_at = time.monotonic() + self._context.writer.interval(0)

    def _has_changed_weights(self, running: scopes.Scopes) -> bool:
        """Return whether a trainable weight has changed.

        That finds a loop that trains without backward(), such as one that calls `torch.autograd.grad`.
        """
        found, walk = changes.capture(self.saver.baseline, running, check_later=True)
        return any(
            tensors.is_trainable(walk.objects[number])
            and tensors.digest_of(node.data) != self._digest_of(number)
            for number, node in found.graph.nodes.items()
            if node.data is not None
        )

    def _digest_of(self, number: int) -> str:
        node = self.saver.baseline.graph.nodes.get(number)
        return node.digest if node else ""

    def copy_before_failed_fetch(self, path: list[Level]) -> None:
        """Take a copy after the iterator has raised.

        The fetch may have drawn random numbers, so the copy gets the states from before it.
        """
        draws = path[-1].draws
        if draws and self._has_trained and not self._context.has_a_bad_loss:
            after = draws.apply(draws.before)
            self._context.attempt(functools.partial(self._save, path, at_once=True))
            draws.apply(after)

    def end(self, level: Level, failed: bool) -> None:
        """End the stage, with a last copy if it has trained and has not failed."""
        if self.way_back and not failed:
            self.resumption.lose_the_way("the loop ended before it came to the place of the checkpoint")
        began = time.monotonic()
        self._context.attempt(functools.partial(self._end, level, failed))
        if level.occurrence:
            self._context.overhead += time.monotonic() - began

    def _end(self, level: Level, failed: bool) -> None:
        with self._context.undisturbed():
            running = self._scopes()
            has_trained = (
                self._was_resumed
                or self._has_trained
                or (level.count > 0 and self._has_changed_weights(running))
            )
            if has_trained and not failed and not self._was_over:
                self.saver.save(running, [level], at_once=True, is_end=True)
            if has_trained and not failed:
                self._note_trained(running)
            self._context.stop_watching_losses()
            if has_trained:
                self._on_end(self.saver.entry, failed)

    def _note_trained(self, running: scopes.Scopes) -> None:
        """Remember which weights this stage has trained, since later stages start from them."""
        walk = Walk()
        walk.run(running)
        old = self.saver.baseline.numbers
        weights = (walk.objects[number] for number in baseline.optimized(walk))
        trained = [
            each for each in weights if old.get(id(each), -1) in self.saver.read or id(each) not in old
        ]
        history.note_trained(trained, self.saver.entry.id)


def _generators_in(walk: Walk) -> dict[str, Any]:
    """Return the random generators that are not a GPU's default one, by their paths."""
    found = scopes.host_generators()
    for number, node in walk.graph.nodes.items():
        is_own = node.kind is Kind.CONVERTED and walk.owners[number].scope != scopes.RANDOM
        if is_own and converters.is_random(node) and len(found) < _MOST_GENERATORS:
            found[path_to(walk, number)] = walk.objects[number]
    return found


def _is_a_large_activation(value: Any) -> bool:
    parts = dict.values(value) if isinstance(value, dict) else [value]
    return any(
        tensors.is_tensor(each) and each.grad_fn is not None and tensors.size_of(each) > _LARGEST_TEMPORARY
        for each in parts
    )


def _leave_out_activations(running: scopes.Scopes, level: Level) -> None:
    """Keep large outputs of the model out of the copy.

    They can be larger than its weights, and the next step makes them anew.
    """
    if level.total is None or level.count >= level.total:
        return
    frames = [each for each in running.values() if isinstance(each, scopes.FrameScope)]
    scope = next((each for each in frames if id(each.frame) == level.frame), running[scopes.GLOBALS])
    variables = scope.read()
    temporary = set(level.site.assigns) - set(level.site.reads)
    scope.left_out = {name for name in temporary if _is_a_large_activation(variables.get(name))}
