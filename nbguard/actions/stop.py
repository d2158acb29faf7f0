"""Decide when to stop the cell, and keep the reason in the report. `Stopper` raises the exception."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from dataclasses import replace
from types import FrameType

from nbguard.actions.action import Action, Findings, Handler
from nbguard.actions.stopper import Stopper
from nbguard.children.ending import awaited_processes, end_children, end_processes
from nbguard.diagnoses.core.diagnosis import has, order
from nbguard.model import report as model
from nbguard.model.evidence import Evidence, Rank
from nbguard.model.report import Finding, Report, State
from nbguard.model.traits import Trait
from nbguard.model.units import duration
from nbguard.model.waits import Waits
from nbguard.patterns.waits import is_blocked
from nbguard.run.scene import Scene

_FIRE_EVERY_S = 1.0
_FIRES_BEFORE_SAYING_SO = 7  # torch's own wait ends every 5 s
_UNWINDING_S = 3.0  # after a stop; a cell that runs on for longer has caught it
_BACKSTOP_S = 2.0  # past --timeout, for a diagnosis to speak first


def _beyond_reach(waits: Waits, finding: Finding) -> list[int]:
    """Return the pids of the processes that an exception in the cell would not end.

    A `!command` would be left running, and an executor's stuck workers would hold up its shutdown.
    """
    pids = []
    if waits.script and waits.script.own_terminal:
        pids += [process.pid for process in waits.script.processes]
    if finding.code == "worker-stuck" and finding.loader is None:
        for group in waits.worker_groups:
            if group.awaited and group.kind == "executor":
                pids += [
                    each.process.pid for each in group.workers if not each.death and is_blocked(each.process)
                ]
    return pids


def _is_polling(waits: Waits, finding: Finding) -> bool:
    """Whether the cell may move about in a polling loop while it is stuck."""
    return (
        has(finding, Trait.POLLS) or bool(waits.script) or any(group.awaited for group in waits.worker_groups)
    )


class Stop(Action):
    name = "stop"

    def __init__(self, scene: Scene, commands: dict[str, Handler]) -> None:
        self.scene = scene
        self._stopper = Stopper()
        commands["stop"] = self._on_request
        self._asked = False  # by the user
        self._fired_at = -_FIRE_EVERY_S
        self._fires = 0  # tries at stopping since the last one that worked
        self._position: object = None
        self._since = 0.0  # at that position
        self._reason: Finding | None = None
        # The finding that stopped the cell, and when. It is kept, since stopping destroys its evidence.
        self._pinned: tuple[Finding, float] | None = None

    def open(self) -> None:
        self._stopper.arm()
        self.scene.stop_in_place = self._stop_for_a_limit

    def close(self) -> None:
        self._stopper.disarm()

    def _on_request(self) -> tuple[bool, str]:
        self._asked = True
        self.scene.stop_asked_at = time.monotonic()
        return True, "Stopping the cell. Your variables are kept."

    def is_pending(self) -> bool:
        return self._asked or bool(self.scene.faults.any_off and self.scene.options.timeout)

    def _where(self, frame: FrameType | None = None) -> object:
        """Return a value that changes when the present wait is over.

        During a wait for a batch, it is a list.
        """
        waits = [
            (track.key, track.wait)
            for track in self.scene.progress.tracks
            if track.waiter == self.scene.thread
        ]
        return waits or self.scene.position(frame)

    def before_assessing(self) -> None:
        if (position := self._where()) != self._position:
            self._position = position
            self._since = self.scene.clock.now

    def consider(self, findings: Findings, evidence: Evidence, state: State) -> Findings:
        self._reason = next((finding for finding in findings if finding.stop), None)
        return findings

    def amend(self, findings: Findings, state: State) -> Findings:
        if self._pinned is None:
            return findings
        pinned, at = self._pinned
        scene = self.scene
        others = [finding for finding in findings if finding.code != pinned.code]
        still = scene.progress.delivered == scene.stopped_at and scene.clock.now - at < _UNWINDING_S
        if state == "stopped" or (state == "running" and still):
            return pinned, *others
        if any(finding.alarm and finding.code == pinned.code for finding in findings):
            return findings
        note = replace(
            pinned, severity="note", title=f"Stopped, and the cell went on: {pinned.title}", stop=""
        )
        return tuple(sorted([note, *others], key=order))

    def act(self, report: Report, evidence: Evidence) -> None:
        options = self.scene.options
        awaits_a_batch = isinstance(self._position, list)
        waited = self.scene.clock.now - self._since if awaits_a_batch else 0
        limit = None if options.observe or options.recover else options.timeout
        if self._asked:
            alarm = next(iter(report.alarms), None)
            self._fire(evidence, "Stopped at your request.", finding=alarm, position=None)
        elif self._reason and not options.observe:
            position = None if _is_polling(evidence.waits, self._reason) else self._position
            self._fire(evidence, "", finding=self._reason, position=position)
        # The part of nbguard that is switched off may be the one that times a wait for a batch.
        elif self.scene.faults.any_off and limit and waited >= limit + _BACKSTOP_S:
            words = f"No batch came within the --timeout of {duration(limit)}."
            self._fire(evidence, words, finding=None, position=self._position)

    def _stop_for_a_limit(
        self, still_wanted: Callable[[FrameType | None], bool], deliver: Callable[[], str]
    ) -> None:
        now = time.monotonic()
        if now - self._fired_at >= _FIRE_EVERY_S:
            self._fired_at = now
            self._stopper.fire(lambda frame: self.scene.running and still_wanted(frame), deliver)

    def _fire(self, evidence: Evidence, words: str, finding: Finding | None, position: object) -> None:
        """Try to stop the cell, if it is still at `position`. With None, stop it wherever it is."""
        now = time.monotonic()
        scene = self.scene
        if now - self._fired_at < _FIRE_EVERY_S:
            return
        self._fired_at = now
        self._fires += 1
        end_them = functools.partial(self._end_children, evidence.waits, evidence.distributed.ranks, finding)
        end = functools.partial(scene.faults.run, self.name, "children", end_them)
        if self._stopper.is_held_up:  # on Windows, only their end ends a wait for processes
            end()
        if self._fires == _FIRES_BEFORE_SAYING_SO:
            scene.faults.notify("nbguard cannot stop this cell inside a native call. Restart the kernel.")

        def deliver() -> str:
            scene.stopped_at = scene.progress.delivered
            if self._asked:
                scene.stop = model.Stop("request")
            else:
                scene.stop = model.Stop((finding.stop if finding else "") or "timeout")
            self._fires = 0
            self._asked = False
            self._pinned = (finding, scene.clock.now) if finding else None
            end()
            if finding is None:
                return words
            return f"{words} {finding.title} [{finding.code}]".strip()

        self._stopper.fire(lambda frame: scene.running and position in (None, self._where(frame)), deliver)

    def _end_children(self, waits: Waits, ranks: tuple[Rank, ...], finding: Finding | None) -> None:
        """End the processes that the cell waits for, and stuck ranks. A job in the background goes on."""
        doomed = awaited_processes(self.scene.thread)
        if finding and finding.code == "rank-stuck":
            doomed |= {rank.pid for rank in ranks if rank.place.rank is not None}
        if finding and finding.alarm:
            end_processes(_beyond_reach(waits, finding), self.scene.ended_by_us)
        if self.scene.record:
            end_children(self.scene.record.ranks, doomed, self.scene.ended_by_us)
