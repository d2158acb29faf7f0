"""The action behind `--max-time` and `--stop-on-nan`: a stop at a step boundary.

Once a stop is wanted, it comes at the first of these moments at which no gradients wait for their step:

1. with checkpoints, just after a copy, which is taken between two turns of the training loop;
2. at the next turn of the loop that has called backward();
3. in an evaluation, when a loader gives a batch.

A cell that comes to none of them is stopped where it is, as an interrupt would stop it.
"""

from __future__ import annotations

import functools
import math
import time
import traceback
from dataclasses import dataclass, field, replace
from threading import get_ident
from types import FrameType

from nbguard.actions import limit_wording as wording
from nbguard.actions.action import Action, Handler
from nbguard.actions.gradients import Gradients
from nbguard.actions.loop_turns import NextTurn
from nbguard.actions.stopper import TrainingStopped
from nbguard.children.ending import awaited_processes, end_processes
from nbguard.model.evidence import Evidence
from nbguard.model.report import Report, Stop
from nbguard.probes.processes import family
from nbguard.probes.sources import origin_of
from nbguard.run import unattended
from nbguard.run.scene import Scene

# Losses in a row that are not finite. Finite weights may recover, as when a GradScaler skips bad batches.
STREAK_WITH_NAN_WEIGHTS = 5
STREAK_WITH_FINITE_WEIGHTS = 50

_COPY_WAIT_S = 15.0  # for an evaluation or an epoch to end, so that an exact copy can be taken
# The wait for any boundary is a few times the longest step so far, within these bounds.
_SHORTEST_PATIENCE_S = 30.0
_LONGEST_PATIENCE_S = 600.0
_TIMES_A_STEP = 3


@dataclass
class _Wanted:
    """A stop that waits for its moment."""

    stop: Stop
    gradients: Gradients
    since: float = field(default_factory=time.monotonic)
    is_hurried: bool = False  # a copy has been asked for, exact or not
    fetched: set[int] = field(default_factory=set)  # the loaders that gave a batch since the last backward()

    @property
    def waited(self) -> float:
        return time.monotonic() - self.since


class Limits(Action):
    name = "limits"

    def __init__(self, scene: Scene, commands: dict[str, Handler]) -> None:
        self.scene = scene
        commands[unattended.OUT_OF_TIME] = functools.partial(self._on_request, wording.RUN_IS_OUT_OF_TIME)
        commands[unattended.TERMINATED] = functools.partial(self._on_request, wording.RUN_IS_TERMINATED)
        self._began = time.monotonic()
        self._max_times: dict[float, float | None] = {}  # of the cell and its blocks, by when each began
        self._deadline = math.inf
        self._max_time = 0.0  # the one that sets the deadline
        self._stops_on_nan = False
        self._requested: Stop | None = None
        self._wanted: _Wanted | None = None
        self._done: Stop | None = None
        self._stopped_for: object = None  # the deadline and the request at the last stop for time
        self._next_turn = NextTurn(self._at_a_turn)
        self._moves = 0
        self._moved_at = 0.0
        self._longest_step = 0.0

    def configure(self) -> None:
        """Take up the limits. A block's time counts from its start, and the cell's goes on meanwhile."""
        options = self.scene.options
        began = options.timed_from or self._began
        self._max_times = {start: limit for start, limit in self._max_times.items() if start < began}
        self._max_times[began] = options.max_time
        deadlines = [(start + limit, limit) for start, limit in self._max_times.items() if limit]
        if options.observe:
            if deadlines or options.stop_on_nan:
                self.scene.faults.notify(wording.OBSERVING)
            deadlines = []
        self._deadline, self._max_time = min(deadlines, default=(math.inf, 0.0))
        self._stops_on_nan = options.stop_on_nan and not options.observe
        self._withdraw()
        has_limits = deadlines or self._stops_on_nan or self._requested
        self.scene.tap.check_limits = self._after_backward if has_limits else None

    def _on_request(self, stop: Stop) -> tuple[bool, str]:
        self._requested = self._requested or stop
        self.scene.tap.check_limits = self._after_backward
        return True, "Stopping the cell at the end of its step."

    def _is_out_of_time(self) -> bool:
        return self._requested is not None or time.monotonic() >= self._deadline

    def _want(self, stop: Stop) -> None:
        self._wanted = _Wanted(stop, Gradients(self.scene.tap))
        self.scene.between_steps(self._at_a_batch)
        if keeper := self.scene.keeper:
            keeper.context.halt = None if stop.reason == "not-finite" else self

    def _want_time_stop(self) -> None:
        if self._wanted is None and self._is_out_of_time():
            self._want(self._requested or wording.out_of_time(self._max_time))

    def _withdraw(self) -> None:
        self._wanted = None
        if keeper := self.scene.keeper:
            keeper.context.halt = None
            keeper.context.halt_at = math.inf
            keeper.context.has_a_bad_loss = False

    # In the training's thread

    def _after_backward(self) -> None:
        """Check the limits. A cell that has caught a stop and trains on is stopped again from here."""
        __tracebackhide__ = True
        if get_ident() != self.scene.thread:
            return
        if keeper := self.scene.keeper:
            keeper.context.halt_at = self._deadline
        if self._stops_on_nan:
            self._check_losses()
        self._want_time_stop()
        if wanted := self._wanted:
            wanted.gradients.count_backward()
            wanted.fetched.clear()
            if self._next_turn.is_possible:
                self.scene.faults.run(self.name, "turn", self._next_turn.watch)
            else:
                self.scene.tap.before_backward = self._at_a_turn

    def _check_losses(self) -> None:
        tap = self.scene.tap
        if keeper := self.scene.keeper:
            keeper.context.has_a_bad_loss = tap.bad_losses > 0
        enough = STREAK_WITH_NAN_WEIGHTS if tap.has_nan_weights else STREAK_WITH_FINITE_WEIGHTS
        if tap.bad_losses >= enough and not (self._wanted and self._wanted.stop.reason == "not-finite"):
            self._want(wording.not_finite(tap.bad_losses))

    def _at_a_turn(self) -> None:
        __tracebackhide__ = True
        if get_ident() == self.scene.thread and self.is_ready() and not self._awaits_a_copy(self._patience):
            self.carry_out()

    def _at_a_batch(self) -> None:
        """Stop a loop that takes batches and calls no backward()."""
        __tracebackhide__ = True
        wanted = self._wanted
        if wanted is None:
            return
        if get_ident() == self.scene.thread:
            loader = self.scene.tap.latest.key
            if loader in wanted.fetched and self.is_ready() and not self._awaits_a_copy(_COPY_WAIT_S):
                self.carry_out()
            wanted.fetched.add(loader)
        self.scene.between_steps(self._at_a_batch)

    def _awaits_a_copy(self, longest_s: float) -> bool:
        keeper = self.scene.keeper
        wanted = self._wanted
        if keeper is None or wanted is None or keeper.context.halt is None:
            return False
        return keeper.is_training and wanted.waited < longest_s

    def is_ready(self) -> bool:
        """Whether the stop that is wanted may come now, as far as the gradients go."""
        wanted = self._wanted
        if wanted is None:
            return False
        return not self.scene.faults.attempt(self.name, "gradients", wanted.gradients.await_a_step, False)

    def carry_out(self) -> None:
        __tracebackhide__ = True
        if wanted := self._wanted:
            raise TrainingStopped(self._note_stop(wanted.stop))

    def _note_stop(self, stop: Stop) -> str:
        """Note that the cell is being stopped, and return the exception's message."""
        scene = self.scene
        if stop.reason != "not-finite":
            self._stopped_for = (self._deadline, self._requested)
        self._withdraw()
        self._next_turn.cancel()
        scene.tap.bad_losses = 0  # a search may catch the stop, and go on with a new model
        scene.tap.has_nan_weights = False
        scene.surface.always = True
        scene.stop = self._done = stop = replace(stop, advice=wording.how_to_go_on(stop, scene))
        return f"{stop.why} {stop.advice}"

    # In the watchdog's thread

    @property
    def _patience(self) -> float:
        return min(max(_SHORTEST_PATIENCE_S, _TIMES_A_STEP * self._longest_step), _LONGEST_PATIENCE_S)

    def is_pending(self) -> bool:
        now = time.monotonic()
        moves = self.scene.progress.moves
        if moves != self._moves:
            if self._moves:
                self._longest_step = max(self._longest_step, now - self._moved_at)
            self._moves = moves
            self._moved_at = now
        # What the cell does after it has caught a stop, such as saving its model, is left alone.
        if self._stopped_for != (self._deadline, self._requested):
            self._want_time_stop()
        return self._wanted is not None

    def act(self, report: Report, evidence: Evidence) -> None:
        if self._stops_on_nan and not (self._wanted or self._done):
            self._check_children(evidence)
        wanted = self._wanted
        if wanted is None:
            return
        keeper = self.scene.keeper
        is_late = wanted.waited >= _COPY_WAIT_S or wanted.stop.reason == "terminated"
        if keeper and keeper.context.halt and is_late and not wanted.is_hurried:
            wanted.is_hurried = True
            keeper.context.is_urgent = True
        if self._has_no_boundary(wanted, evidence):
            self.scene.stop_in_place(self._may_stop_at, functools.partial(self._stop_in_place, wanted.stop))

    def _check_children(self, evidence: Evidence) -> None:
        """Want a stop if the loss of a script or a rank that the cell has started stays non-finite."""
        for rank in evidence.distributed.ranks:
            bad = rank.evidence.training.bad_loss
            if rank.alive and bad and bad.in_a_row >= STREAK_WITH_FINITE_WEIGHTS and self._awaits(rank.pid):
                self._want(wording.not_finite(bad.in_a_row))
                return

    def _awaits(self, pid: int) -> bool:
        return pid in family(*awaited_processes(self.scene.thread))

    def _has_no_boundary(self, wanted: _Wanted, evidence: Evidence) -> bool:
        tap = self.scene.tap
        if not tap.moves and tap.optimizer_steps_at_backward is None and not tap.tracks:
            return not self._awaits_a_copy(_COPY_WAIT_S)
        if any(rank.alive and self._awaits(rank.pid) for rank in evidence.distributed.ranks):
            return True
        is_stepping = time.monotonic() - self._moved_at < self._patience
        if is_stepping and tap.optimizer_steps == tap.optimizer_steps_at_backward:
            return wanted.waited >= _LONGEST_PATIENCE_S  # it is in a long accumulation
        return wanted.waited >= self._patience

    def _may_stop_at(self, frame: FrameType | None) -> bool:
        """Whether an exception here would come in the user's code, and cut no copy or import short."""
        keeper = self.scene.keeper
        frame = frame or self.scene.top_frame()
        if self._wanted is None or frame is None or (keeper and keeper.context.is_working):
            return False
        files = [each.f_code.co_filename for each, _ in traceback.walk_stack(frame)]
        if "<frozen importlib._bootstrap>" in files and self._wanted.waited < _SHORTEST_PATIENCE_S:
            return False
        return any(origin_of(file) == "user" for file in files)

    def _stop_in_place(self, stop: Stop) -> str:
        """End the commands that the cell waits for, and return the message. It runs in the cell's thread."""
        self.scene.faults.run(self.name, "children", self._end_children)
        if stop.reason != "not-finite":
            stop = replace(stop, why=f"{stop.why} {wording.IN_PLACE}")
        return self._note_stop(stop)

    def _end_children(self) -> None:
        end_processes(list(family(*awaited_processes(self.scene.thread))), self.scene.ended_by_us)

    # At the cell's end

    def end(self, error: BaseException | None) -> None:
        self._withdraw()
        self._next_turn.cancel()
        self._deadline = math.inf
        self._requested = None
        self.scene.tap.check_limits = None
        self.scene.tap.before_backward = None

    def conclude(self, report: Report, error: BaseException | None) -> Report:
        if report.state != "stopped":
            return replace(report, stop=self._done and replace(self._done, advice=wording.CAUGHT))
        stop = self.scene.stop
        is_saved = report.checkpoint is not None and bool(report.checkpoint.at)
        if stop and stop.why and (is_saved or stop.reason == "not-finite"):
            report = replace(report, can_save=False)
        return replace(report, stop=stop)
