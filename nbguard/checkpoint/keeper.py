"""One cell's checkpoints: when a copy is taken, how a run is resumed, and what the card says of both."""

from __future__ import annotations

import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nbguard.checkpoint import state, values
from nbguard.checkpoint.files import CheckpointError, Copy
from nbguard.checkpoint.loops import Level, Loops
from nbguard.checkpoint.rewrite import Plan
from nbguard.checkpoint.runs import Shelf
from nbguard.checkpoint.state import State
from nbguard.checkpoint.writer import Writer
from nbguard.loader.tap import Tap
from nbguard.model.checkpoint import Checkpoint
from nbguard.model.units import counted, duration
from nbguard.probes.sources import origin_of

_AFRESH = "To start afresh, use --checkpoint in place of --resume."
_FREE_LOOKS, _TIMES_A_LOOK = 16, 200
_FREE_ENDINGS = 4  # outermost loops whose end is kept even if no copy is due


class Keeper:
    def __init__(
        self,
        shelf: Shelf,
        plan: Plan,
        namespace: dict[str, Any],
        tap: Tap,
        resume: bool,
        every: float | None,
        careful: Callable[[Callable[[], object]], None],
    ) -> None:
        """`careful` runs work whose failure must not reach the training."""
        self._shelf, self._plan, self._namespace, self._tap, self._careful = (
            shelf,
            plan,
            namespace,
            tap,
            careful,
        )
        self._notes: dict[str, str] = {}
        self._generators: dict[str, Any] = {}
        self._began, self._steps_before, self._work_before, self._endings = time.monotonic(), 0, 0.0, 0
        self.wanted = ""  # "soon" for a copy at the next boundary, or "at once" for one that takes no memory
        self._looks, self._look_again_at = 0, 0.0  # for generators
        self._source: Copy | None = None
        self._had_finished = self._overwritten = self.copying = False
        run = shelf.to_resume()
        if resume and run:
            self._source, troubles = run.load()
            self._notes |= {trouble: f"{trouble} The copy before it is used." for trouble in troubles}
        elif resume:
            self._notes["start"] = "There is no checkpoint of this cell yet, so it starts afresh."
        elif run and not run.about.finished:
            self._notes["start"] = (
                "This starts afresh. An unfinished run's checkpoint, of "
                f"{counted(run.about.steps, 'step')}, is kept for --resume."
            )
        self._writer = Writer(
            shelf.take_over(run) if resume and run else shelf.new_run(), every, self._written
        )
        self._status = Checkpoint(str(self._writer.run.folder))
        way_back = (
            [
                Level(**level | {"entry": self._decoded(level["entry"])})
                for level in self._source.facts["position"]
            ]
            if self._source
            else []
        )
        self.loops = Loops(self, way_back)
        if self._source:
            self._written(self._source, "", False)

    @property
    def status(self) -> Checkpoint:
        age = time.time() - self._status.at if self._status.at else 0
        return replace(self._status, age=round(age, 1), notes=tuple(self._notes.values()))

    @property
    def is_due(self) -> bool:
        return bool(self.wanted) or (time.monotonic() >= self._writer.due_at and not self._writer.busy)

    @property
    def is_resuming(self) -> bool:
        return self._source is not None

    def _decoded(self, data: Any) -> Any:
        return values.decode(data, self._source.tensors if self._source else {})

    def _state(self) -> State:
        frames = [
            frame
            for frame, _ in traceback.walk_stack(sys._getframe())
            if origin_of(frame.f_code.co_filename) == "user"
        ]
        found = State(self._namespace, frames[::-1], self._plan)
        self._generators = found.generators
        return found

    def random_state(self, anew: bool) -> Any:
        if "torch" not in sys.modules:
            return None
        if anew and (began := time.monotonic()) >= self._look_again_at:  # a loop may begin at every step
            self._careful(self._state)
            self._looks += 1
            self._look_again_at = began + (time.monotonic() - began) * _TIMES_A_LOOK * (
                self._looks > _FREE_LOOKS
            )
        return state.random_state(self._generators)

    def set_random_state(self, saved: Any) -> None:
        self._state()
        if saved:
            state.set_random_state(saved, self._generators)

    def at_boundary(self) -> None:
        if self.is_due:
            self._careful(lambda: self._take(self.loops.path, at_once=self.wanted == "at once"))

    def on_fetch_error(self, before: Any) -> None:
        self._careful(lambda: self._take(self.loops.path, at_once=True, random=before))

    def on_leaving(self, last: Level) -> None:
        self._endings += 1
        if self._endings <= _FREE_ENDINGS or self.is_due:
            self._careful(lambda: self._take([last], at_once=False, finished=True))

    def _take(self, path: list[Level], at_once: bool, random: Any = None, finished: bool = False) -> None:
        self.copying, self.wanted = True, ""
        try:
            if self._tap.steps or self.loops.turned:  # else there is nothing new to keep
                self._writer.wait()
                self._copy(path, at_once, random, finished)
        finally:
            self.copying = False

    def _copy(self, path: list[Level], at_once: bool, random: Any, finished: bool) -> None:
        began = time.monotonic()
        found, track = self._state(), self._tap.latest
        copy = found.capture()
        position = [
            {
                "ordinal": each.ordinal,
                "count": each.count,
                "broken": finished and each.broken,
                "entry": values.encode(each.entry, f"random/{at}", copy.tensors),
            }
            for at, each in enumerate(path)
        ]
        steps = self._steps_before + self._tap.steps
        turns = ", ".join(f"{each.count + (each is not path[-1]):,}" for each in path)
        place = f"step {steps:,}" + (
            f" (turn {turns} of its loops)"
            if len(path) > 1
            else ""
            if path
            else f" (epoch {track.epoch}, batch {track.batch:,})"
        )
        copy.facts.update(
            position=position,
            steps=steps,
            place=place,
            finished=finished,
            at=time.time(),
            work=self._work_before + began - self._began,
        )
        copy.facts["random"] = values.encode(
            random or state.random_state(found.generators), "random", copy.tensors
        )
        copy.facts["unkept"] = found.unkept
        if found.unkept:
            self._notes["unkept"] = f"The checkpoint cannot keep {_listed(found.unkept)}."
        self._writer.submit(copy, began, at_once)

    def _written(self, copy: Copy, trouble: str, full: bool) -> None:
        self._status = replace(self._status, no_room=trouble * full)
        if trouble:
            self._notes["write"] = (
                f"The latest checkpoint was not written, since {trouble}. Any earlier one is kept."
            )
        else:
            self._notes.pop("write", None)
            self._status = replace(
                self._status,
                at=copy.facts["at"],
                place=copy.facts["place"],
                work=round(copy.facts["work"], 1),
            )

    def restore(self, arrived: bool) -> None:
        if (copy := self._source) is None:
            return
        found = self._state()
        if differences := found.differences(copy, all_there=arrived):
            self.lose_the_way("; ".join(differences[:3]))
        found.restore(copy)
        self._overwritten = True
        if not arrived:
            return
        facts = copy.facts
        state.set_random_state(self._decoded(facts["random"]), found.generators)
        self._steps_before, self._work_before, self._began = (
            facts["steps"] - self._tap.steps,
            facts["work"],
            time.monotonic(),
        )
        self._source, self._had_finished = None, facts["finished"]
        self._notes["start"] = (
            f"Resumed from the checkpoint at {facts['place']}, which holds {duration(facts['work'])} of "
            "training."
        )
        self._notes |= {
            caveat: f"It may differ from an undisturbed run: {caveat}." for caveat in self._caveats(facts)
        }

    def _caveats(self, facts: dict[str, Any]) -> list[str]:
        loaders = [loader for track in self._tap.tracks if (loader := track.loader()) is not None]
        caveats = {
            "its position is out of reach, so the loop begins again and repeats those steps": not facts[
                "position"
            ],
            "persistent workers begin their random numbers afresh": any(
                getattr(each, "persistent_workers", False) for each in loaders
            ),
            "an iterable dataset may give other samples": any(track.iterable for track in self._tap.tracks),
            "batches that are taken with next() begin again": self._plan.draws,
            f"the checkpoint lacks {_listed(facts['unkept'])}": bool(facts["unkept"]),
        }
        return [caveat for caveat, holds in caveats.items() if holds]

    def lose_the_way(self, why: str) -> None:
        self.loops.open, self._source = False, None
        harm = (
            "Run your set-up cells again, since part of it was loaded"
            if self._overwritten
            else "Nothing has been overwritten"
        )
        self._notes["start"] = "The checkpoint does not fit this cell, so it was not resumed."
        raise CheckpointError(
            f"The checkpoint in {self._status.folder} does not fit this cell: {why}. {harm}. {_AFRESH}"
        )

    def between_batches(self) -> None:
        """For a training whose loops are out of reach."""
        if self._source is not None and not self.loops.way_back:
            self.restore(arrived=True)
        elif self.is_due and not self.loops.used and self._source is None:
            self._careful(lambda: self._take([], at_once=self.wanted == "at once"))

    def refuse(self, why: str) -> None:
        self.loops.open, self._source, self._notes = False, None, {"start": why}

    def close(self, finished: bool) -> None:
        if finished and self.loops.open and not self.loops.used and self._source is None:
            self._careful(lambda: self._take([], at_once=True, finished=True))
        self.loops.open = False
        self._writer.wait()
        if self._source is not None and finished:
            self._notes["start"] = (
                "The cell never came to the loop that the checkpoint was in, so the earlier loops were "
                "left out, and nothing was resumed."
            )
        elif self._had_finished and not (self._tap.steps or self.loops.turned):
            self._notes["start"] = (
                "This run had finished. Its state is restored from the checkpoint, and nothing was "
                "trained. To train afresh, use --checkpoint."
            )
        if finished and self._writer.run.about.finished:
            self._shelf.drop_superseded(self._writer.run)
        self._source, self._generators = None, {}


def _listed(unkept: dict[str, str]) -> str:
    return ", ".join(f"{name} (a {kind})" for name, kind in list(unkept.items())[:6])
