"""One round of the watchdog's work: from the observers to evidence, findings and a report."""

from __future__ import annotations

import functools
import os
import platform
import sys
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar

import nbguard
from nbguard.actions.action import Action
from nbguard.agent.facts import describe, frames_from
from nbguard.diagnoses.core import waits
from nbguard.diagnoses.core.engine import diagnose
from nbguard.diagnoses.core.status import gpu_note, loader_statuses, rank_statuses
from nbguard.gather.observer import Moment, Observer, Poll
from nbguard.guarding.history import History
from nbguard.guarding.pace import Pace
from nbguard.logs.tracebacks import unwrap
from nbguard.model.evidence import Evidence, Process
from nbguard.model.report import Report, State
from nbguard.run.scene import Scene

T = TypeVar("T")
_CORES = os.cpu_count() or 1


def each(parts: Iterable[Observer | Action], step: str, *arguments: Any) -> list[Any]:
    """Call that method of each, apart from the others."""
    calls = ((part, functools.partial(getattr(part, step), *arguments)) for part in parts)
    return [part.scene.faults.attempt(part.name, step, call, None) for part, call in calls]


def through(parts: Iterable[Observer | Action], step: str, value: T, *arguments: Any) -> T:
    """As `each`, where each is given what the one before has made of `value`."""
    for part in parts:
        call = functools.partial(getattr(part, step), value, *arguments)
        value = part.scene.faults.attempt(part.name, step, call, value)
    return value


class Assessor:
    def __init__(self, scene: Scene, observers: list[Observer], actions: list[Action]) -> None:
        self._scene, self._observers, self._actions = scene, observers, actions
        self.evidence, self.pace, self._history = Evidence(), Pace(), History()
        self._paused = False

    def is_due(self) -> bool:
        scene = self._scene
        poll = Poll(scene.clock.advance(self._paused), cpu=time.process_time())
        each(self._observers, "poll", poll)
        poll.news |= self._paused or bool(scene.stacks_wanted_by) or any(each(self._actions, "is_pending"))
        return self.pace.wants_assessment(poll, scene.options.timeout)

    def assess(self, state: State, error: BaseException | None) -> Report:
        scene, observers, final = self._scene, self._observers, state != "running"
        self._paused = not final and waits.with_a_person(frames_from(scene.top_frame()))
        moment = Moment(scene.clock.advance(self._paused), final, error)
        self.pace.assessed(moment.now)
        each(self._actions, "before_assessing")
        evidence = through(observers, "observe", self._start(error), moment)
        if isinstance(error, Exception):
            evidence = through(observers, "on_error", evidence, error)
        findings = diagnose(evidence, scene.faults.attempt)
        self.evidence = through(observers, "follow_up", evidence, findings, moment) if findings else evidence
        if self.evidence is not evidence:
            findings = diagnose(evidence := self.evidence, scene.faults.attempt)
        findings = through(self._actions, "consider", findings, evidence, state)
        findings = self._history.update(findings, moment.now, evidence.delivered, state)
        findings = through(self._actions, "amend", findings, state)
        return Report(
            findings,
            state,
            evidence.elapsed,
            loader_statuses(evidence, findings),
            noise=evidence.noise,
            environment=_environment(),
            ranks=rank_statuses(evidence),
            gpus=evidence.gpu.devices,
            gpu_note=gpu_note(evidence.gpu),
            rank=evidence.place.rank if evidence.place else None,
        )

    def _start(self, error: BaseException | None) -> Evidence:
        """Readings that fail when the host is at a limit keep their last value. None of them times a wait."""
        scene, last = self._scene, self.evidence
        return Evidence(
            round(scene.clock.elapsed, 2),
            scene.options.timeout,
            scene.context.cell,
            Process(os.getpid()),
            delivered=scene.tap.delivered,
            error=scene.sources.error(unwrap(describe(error))) if isinstance(error, Exception) else None,
            cores=_CORES,
            host=last.host,
            gpu=replace(last.gpu, wait=None),
        )


def _environment() -> str:
    torch = getattr(sys.modules.get("torch"), "__version__", "not imported")
    return f"nbguard {nbguard.__version__}, Python {platform.python_version()}, torch {torch}, {sys.platform}"
