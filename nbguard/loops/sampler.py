"""Count optimizer steps, and read the cell's loops now and then, in the cell's own thread.

A reading is taken at a step, when a loader begins a pass, or on request in a cell that has neither. Readings
get a small share of the time, so in a fast loop most steps are only counted.
"""

from __future__ import annotations

import collections
import enum
import functools
import math
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from nbguard.hooks import registry
from nbguard.hooks.installer import Installer
from nbguard.loader.losses import hide_from_the_compiler
from nbguard.loader.tap import Tap
from nbguard.loader.track import Track
from nbguard.loops import naming
from nbguard.loops.budget import Budget
from nbguard.loops.nest import Nest, read_nest
from nbguard.loops.search import items_given
from nbguard.loops.syntax import Outlines
from nbguard.patterns.errors import is_a_workers_death

# The time between two readings at steps. It grows with the run, whose pace is soon known.
_SOONEST_S = 0.1
_LATEST_S = 0.5
_SHARE_OF_THE_RUN = 0.1
_OTHERS_EVERY_S = 1.0  # for an optimizer that is not the one followed
_SHARE = 0.002  # of the time for readings, and as much again for searches of all objects
_ALLOWANCE_S = 0.1
_LONGEST_READING_S = 0.005
_SILENT_SHARE = 0.01  # the same in a silent cell
_SEARCH_AFTER_S = 2.0
_MOST_OPTIMIZERS = 256


class Occasion(enum.Enum):
    STEP = enum.auto()
    PASS = enum.auto()  # a loader begins one
    SILENCE = enum.auto()


@dataclass(eq=False, slots=True)
class Stepper:
    """One optimizer's count of steps. Where there is no optimizer, one stands for `backward()`."""

    optimizer: Callable[[], object]  # a weak reference
    steps: int = 0
    due_step: float = 0  # the step that gets the next reading, unless `due_at` comes first
    due_at: float = 0.0
    followed_steps: int = -1  # those of the followed optimizer, when this one was last read


@dataclass(frozen=True)
class Reading:
    occasion: Occasion
    at: float  # by `perf_counter`
    nest: Nest
    backwards: int  # calls of backward() by then
    stepper: Stepper | None
    steps: int  # that stepper's by then
    passes: dict[int, tuple[int, int]]  # each loader's pass and batch by then, by its key
    loss: float | None = None
    track: Track | None = None  # the one that begins a pass
    has_gradients: bool = True


class Sampler:
    def __init__(self, tap: Tap, on_fault: Callable[[Exception], None]) -> None:
        self.readings: collections.deque[Reading] = collections.deque(maxlen=256)  # the watchdog takes them
        self.followed: Stepper | None = None  # the stepper whose steps are shown
        self._tap = tap
        self._on_fault = on_fault
        self._thread = threading.get_ident()
        self._outlines = Outlines()
        self._budget = Budget(_SHARE, _ALLOWANCE_S, _LONGEST_READING_S)
        self._silent_budget = Budget(_SILENT_SHARE, _ALLOWANCE_S, _LONGEST_READING_S)
        self._search_budget = Budget(_SHARE, _ALLOWANCE_S)
        self._silent_search_budget = Budget(_SILENT_SHARE, 3 * _ALLOWANCE_S)
        self._began = perf_counter()
        self._steppers: dict[int, Stepper] = {}  # by the optimizer's id
        self._of_backward = Stepper(lambda: None)
        self._nest = Nest()  # at the followed stepper's last reading
        self._hooks = Installer()

    def install(self) -> None:
        self._hooks.install(registry.OPTIMIZER_STEP, self._wrap_step)
        self._tap.on_backward = self._on_backward
        self._tap.on_pass = self._on_pass

    def remove(self) -> None:
        self._thread = 0
        self._tap.on_backward = None
        self._tap.on_pass = None
        self._hooks.remove()

    def _wrap_step(self, stock: Any) -> Any:
        tap = self._tap
        steppers = self._steppers

        def count(optimizer: Any) -> None:  # it runs at every step, so `_on_backward`'s lines are repeated
            stepper = steppers.get(id(optimizer))
            if stepper is None or stepper.optimizer() is not optimizer:
                stepper = self._add(optimizer)
            stepper.steps += 1
            tap.optimizer_steps += 1
            if stepper.steps >= stepper.due_step or perf_counter() >= stepper.due_at:
                self._at_a_step(stepper)

        hide_from_the_compiler(count)
        torch = sys.modules["torch"]

        def _optimizer_step_code(optimizer: Any) -> Any:
            __tracebackhide__ = True
            compiler = getattr(torch, "compiler", None)
            if not getattr(compiler, "is_compiling", bool)():
                count(optimizer)
            return stock(optimizer)

        return _optimizer_step_code

    def _add(self, optimizer: Any) -> Stepper:
        self._tap.on_backward = None
        if len(self._steppers) >= _MOST_OPTIMIZERS:
            for key, stepper in list(self._steppers.items()):
                if stepper.optimizer() is None:
                    self._steppers.pop(key, None)
        stepper = Stepper(weakref.ref(optimizer))
        self._steppers[id(optimizer)] = stepper
        return stepper

    def _on_backward(self) -> None:
        stepper = self._of_backward
        stepper.steps += 1
        if stepper.steps >= stepper.due_step or perf_counter() >= stepper.due_at:
            self._at_a_step(stepper)

    def _at_a_step(self, stepper: Stepper) -> None:
        now = perf_counter()
        stepper.due_step = math.inf
        stepper.due_at = now + min(_LATEST_S, max(_SOONEST_S, _SHARE_OF_THE_RUN * (now - self._began)))
        nest = self._read(is_silent=False)
        if nest is None:
            return
        if self.followed is not None and stepper is not self.followed and not self._takes_over(stepper, nest):
            stepper.followed_steps = self.followed.steps
            stepper.due_at = perf_counter() + _OTHERS_EVERY_S
            return
        is_new = stepper is not self.followed or _keys(nest) != _keys(self._nest)
        if self.followed is not None and stepper is not self.followed:
            self.followed.followed_steps = stepper.steps - 1
        self.followed = stepper
        self._nest = nest
        self._note(Occasion.STEP, nest)
        loops = naming.down_to_the_step(nest.loops)
        if is_new:  # two readings in a row show how many steps a turn has
            stepper.due_step = stepper.steps + 1
        elif loops and loops[-1].loader is None and loops[-1].number and loops[-1].total:
            stepper.due_step = stepper.steps + loops[-1].total - loops[-1].number + 1  # it begins again then

    def _takes_over(self, stepper: Stepper, nest: Nest) -> bool:
        """Return whether to follow this optimizer from now on.

        Of two that take turns, as in a GAN, the one that is in fewer loops is followed.
        """
        assert self.followed is not None
        if self.followed is self._of_backward or stepper.followed_steps == self.followed.steps:
            return True
        keys = _keys(nest)
        followed_keys = _keys(self._nest)
        if len(keys) > len(followed_keys) and keys[: len(followed_keys)] == followed_keys:
            return False
        return stepper.steps == 1 or len(keys) < len(followed_keys)

    def _on_pass(self, track: Track) -> None:
        if track.spare:
            return
        nest = self._read(is_silent=False)
        if nest is None:
            return
        track.own_epoch = naming.epoch_in(nest.loops)
        self._note(Occasion.PASS, nest, track)
        if self.followed:
            self.followed.due_step = 0

    def in_silence(self) -> None:
        """Take a reading wherever the cell's thread is."""
        nest = self._read(is_silent=True)
        if nest is not None:
            self._note(Occasion.SILENCE, nest)

    def _read(self, is_silent: bool) -> Nest | None:
        budget = self._silent_budget if is_silent else self._budget
        if threading.get_ident() != self._thread or not budget.allows:
            return None
        search = functools.partial(self._search, is_silent)
        try:
            with budget.spending():
                return read_nest(sys._getframe(), self._outlines, self._tap.tracks, search)
        except Exception as error:
            if is_a_workers_death(error):
                raise
            self._thread = 0
            self._on_fault(error)
            return None

    def _search(self, is_silent: bool, container: object) -> int | None:
        """Return a loop's place in a container, if the search for it is worth its time now."""
        if type(container) in (list, tuple) and not is_silent:  # a list has an end, and steps are counted
            return None
        budget = self._silent_search_budget if is_silent else self._search_budget
        if perf_counter() < self._began + _SEARCH_AFTER_S or not budget.allows:
            return None
        with budget.spending():
            return items_given(container)

    def _note(self, occasion: Occasion, nest: Nest, track: Track | None = None) -> None:
        tap = self._tap
        reading = Reading(
            occasion=occasion,
            at=perf_counter(),
            nest=nest,
            backwards=tap.steps,
            stepper=self.followed,
            steps=self.followed.steps if self.followed else 0,
            passes={each.key: (each.epoch, each.batch) for each in tap.tracks},
            loss=tap.losses[-1] if tap.losses else None,
            track=track,
            has_gradients=track is None or sys.modules["torch"].is_grad_enabled(),
        )
        self.readings.append(reading)


def _keys(nest: Nest) -> list[object]:
    return [loop.key for loop in nest.loops]
