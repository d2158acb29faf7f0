"""Turn the readings of a cell's loops into its progress: the epoch, the step, and the time left."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from nbguard.loader.progress import Progress as Counters
from nbguard.loader.track import Track
from nbguard.loops import naming
from nbguard.loops.curve import Curve
from nbguard.loops.loop import Key, Loop
from nbguard.loops.sampler import Occasion, Reading
from nbguard.loops.timing import Timing
from nbguard.model.progress import Count, Progress, TimeLeft
from nbguard.model.units import rounded_time, time_left

_FRESH_S = 1.0  # a reading that is older must be brought up to date, or left out
_STALLED_S = 10.0
_STALLED_TURNS = 3
# A pass with gradients on is an evaluation once it has had so many batches and seconds, and no step.
_UNTRAINED_BATCHES = 3
_UNTRAINED_S = 2.0


@dataclass
class _Rhythm:
    """How the step's loop turned between its last two readings."""

    key: Key = ()
    turns: int = 0
    steps: int = 0
    backwards: int = 0


class TrainingProgress:
    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._timing = Timing()
        self._pass_timing = Timing()
        self._step: Reading | None = None
        self._pass: Reading | None = None
        self._rhythm = _Rhythm()
        self._curve = Curve()

    def take(self, reading: Reading) -> None:
        if reading.occasion is Occasion.PASS:
            self._pass = reading
            self._pass_timing.add(reading.at, _loops_of_a_pass(reading, batch=1))
        elif reading.occasion is Occasion.STEP:
            loops = naming.down_to_the_step(reading.nest.loops)
            self._note_rhythm(reading, loops)
            self._step = reading
            self._timing.add(reading.at, loops)
            if reading.loss is not None:
                self._curve.add(reading.at, reading.loss)

    def _note_rhythm(self, reading: Reading, loops: tuple[Loop, ...]) -> None:
        before = self._step
        if not loops or loops[-1].number is None:
            return
        loop = loops[-1]
        if loop.key != self._rhythm.key:
            self._rhythm = _Rhythm(loop.key)
        if before is None or before.stepper is not reading.stepper:
            return
        earlier = naming.down_to_the_step(before.nest.loops)
        same_run = [(each.key, each.number) for each in earlier[:-1]] == [
            (each.key, each.number) for each in loops[:-1]
        ]
        if same_run and earlier and earlier[-1].key == loop.key:
            turns = (loop.number or 0) - (earlier[-1].number or 0)
            if turns > 0:
                steps = reading.steps - before.steps
                self._rhythm = _Rhythm(loop.key, turns, steps, reading.backwards - before.backwards)

    def follow_the_pass(self, now: float) -> None:
        """Time a pass that has no steps. Its batches bring no readings, so they are counted here."""
        reading = self._pass
        if reading and reading.track and self._is_untrained(reading) and reading.track.batch:
            track = reading.track
            self._pass_timing.add(min(now, track.last_seen), _loops_of_a_pass(reading, track.batch))

    def progress(self, now: float, quiet_for: float, has_finished: bool, is_running: bool) -> Progress:
        """Return what is known. `quiet_for` is the time since the last batch or step."""
        progress = Progress()
        if self._step is not None:
            progress = self._of_training(self._step, now, quiet_for, is_running)
        reading = self._pass
        if reading is None or not self._is_untrained(reading) or (has_finished and self._step is not None):
            return progress
        return self._of_a_pass(reading, progress, now, quiet_for, is_running)

    def _is_untrained(self, reading: Reading) -> bool:
        """Return whether the pass that this reading began is the latest, and no step has come since."""
        track = reading.track
        if track is None or reading.passes.get(track.key, (0, 0))[0] != track.epoch:
            return False
        stepped = reading.stepper is not None and reading.stepper.steps != reading.steps
        return not stepped and self._counters.steps == reading.backwards

    def _of_training(self, reading: Reading, now: float, quiet_for: float, is_running: bool) -> Progress:
        steps = reading.stepper.steps if reading.stepper else 0
        progress = Progress(steps=steps, loss=reading.loss, curve=self._curve.points)
        loops = naming.down_to_the_step(reading.nest.loops)
        current = self._brought_up_to_date(reading, loops)
        if current is None and is_running and now - reading.at < _FRESH_S:
            current = loops
        if not current:
            return replace(progress, counts=(Count("step", steps),))
        step = current[-1]
        count = _count(self._unit_of(step), step) or Count("step", steps)
        progress = replace(progress, counts=(*_outer_counts(current[:-1]), count))
        if not is_running or self._is_stalled(self._timing, current, quiet_for):
            return progress
        return replace(progress, left=words_for(self._timing, now, current, reading.nest.more_follows))

    def _unit_of(self, step: Loop) -> str:
        """Return what to call the turns of the step's loop. With accumulation, they are batches."""
        unit = naming.unit_named(step)
        if unit not in ("", "batch") and (step.loader is None or unit == "step"):
            return unit
        return "batch" if self._rhythm.steps < 0.6 * self._rhythm.turns else "step"

    def _brought_up_to_date(self, reading: Reading, loops: tuple[Loop, ...]) -> tuple[Loop, ...] | None:
        """Return the loops with the turns since the reading added, or None if those are not known."""
        if not loops:
            return None
        step = loops[-1]
        turns = self._turns_since(reading, step)
        if turns == 0:
            return loops
        if turns is None or step.number is None:
            return None
        number = step.number + turns
        # The loop may have begun again since, unless it is the only one, or a loader counts its turns.
        is_same_run = len(loops) == 1 or step.loader is not None or number <= (step.total or 0)
        return (*loops[:-1], replace(step, number=number)) if is_same_run else None

    def _turns_since(self, reading: Reading, step: Loop) -> int | None:
        if step.loader is not None:
            track = self._track(step.loader)
            its_pass, batch = reading.passes.get(step.loader, (0, 0))
            if track is not None and track.epoch == its_pass:
                return track.batch - batch
        steps = (reading.stepper.steps if reading.stepper else 0) - reading.steps
        backwards = self._counters.steps - reading.backwards
        rhythm = self._rhythm
        if step.loader is not None:  # the loader is on another pass, which matters only if that trains
            return self._rest_of_the_pass(step, steps, backwards)
        if rhythm.turns and rhythm.backwards == rhythm.turns:
            return backwards
        if not steps or (rhythm.turns and rhythm.steps == rhythm.turns):
            return steps
        return None

    def _rest_of_the_pass(self, step: Loop, steps: int, backwards: int) -> int | None:
        """Return the turns that a loop made before its loader began the pass of an evaluation."""
        if self._pass is None or not self._is_untrained(self._pass) or step.number is None:
            return None
        rhythm = self._rhythm
        for count, between_readings in ((backwards, rhythm.backwards), (steps, rhythm.steps)):
            is_one_each_turn = not count or between_readings == rhythm.turns
            if is_one_each_turn and step.number + count <= (step.total or math.inf):
                return count
        return None

    def _track(self, key: int) -> Track | None:
        return next((track for track in self._counters.tracks if track.key == key), None)

    def _is_stalled(self, timing: Timing, loops: tuple[Loop, ...], quiet_for: float) -> bool:
        usual = timing.usual_turn(loops[-1]) or 0.0
        return quiet_for > max(_STALLED_S, _STALLED_TURNS * usual)

    def _of_a_pass(
        self, reading: Reading, training: Progress, now: float, quiet_for: float, is_running: bool
    ) -> Progress:
        track = reading.track
        assert track is not None
        is_untrained = track.batch >= _UNTRAINED_BATCHES and now - reading.at >= _UNTRAINED_S
        evaluates = not reading.has_gradients or (self._step is not None and is_untrained)
        has_its_loop = any(loop.loader == track.key for loop in reading.nest.loops)
        if self._step is not None and not (evaluates or has_its_loop):
            return training  # such as a loop over steps, which starts its loader again now and then
        loops = _loops_of_a_pass(reading, track.batch)
        batch = _count("batch", loops[-1]) or Count("batch", 0, track.total)
        outer = _outer_counts(loops[:-1]) if has_its_loop or evaluates else _named_counts(loops[:-1])
        is_moving = is_running and not self._is_stalled(self._pass_timing, loops, quiet_for)
        is_over = track.exhausted or (is_running and track.iterator() is None)
        left = None
        if is_moving and self._step is None and has_its_loop:
            left = words_for(self._pass_timing, now, loops, reading.nest.more_follows)
        elif is_moving and self._step is not None and _is_inside(loops, self._step):
            left = training.left
        if not evaluates or is_over:
            return replace(training, counts=(*outer, batch), left=left)
        own_left = words_for(self._pass_timing, now, loops[-1:], False) if is_moving else None
        timing = self._pass_timing if self._step is None else self._timing
        if all(timing.usual_turn(loop) is None for loop in loops[:-1]):
            left = None  # until a whole epoch has been timed, it would leave the evaluations out
        return replace(training, counts=outer, left=left, evaluation=batch, evaluation_left=own_left)


def _loops_of_a_pass(reading: Reading, batch: int) -> tuple[Loop, ...]:
    """Return the loops around a loader's pass, and last the pass itself, at this batch."""
    track = reading.track
    assert track is not None
    loops = reading.nest.loops
    for at, loop in enumerate(loops):
        if loop.loader == track.key:
            return (*loops[:at], replace(loop, number=batch, total=track.total or loop.total))
    return (*loops, Loop((("loader", track.key),), number=batch, total=track.total, loader=track.key))


def _is_inside(loops: tuple[Loop, ...], training: Reading) -> bool:
    """Return whether these loops are within the outermost loop of the training."""
    return bool(training.nest.loops) and loops[0].key == training.nest.loops[0].key


def _count(unit: str, loop: Loop) -> Count | None:
    if not unit or not loop.number:
        return None
    is_within = loop.total is not None and loop.number <= loop.total
    return Count(unit, loop.number, loop.total if is_within else None)


def _outer_counts(loops: tuple[Loop, ...]) -> tuple[Count, ...]:
    counts = map(_count, naming.outer_units(loops), loops)
    return tuple(filter(None, counts))


def _named_counts(loops: tuple[Loop, ...]) -> tuple[Count, ...]:
    counts = (_count(naming.unit_named(loop), loop) for loop in loops)
    return tuple(filter(None, counts))


def words_for(timing: Timing, now: float, loops: tuple[Loop, ...], more_follows: bool) -> TimeLeft | None:
    """Return the time that these loops have left, as it is shown."""
    estimate = timing.estimate(now, loops)
    if estimate is None or estimate.left < 1:
        return None
    seconds = rounded_time(estimate.left, estimate.is_rough)
    at_most = any(loop.may_end_early for loop in loops)
    return TimeLeft(seconds, time_left(seconds, at_most, more_follows))
