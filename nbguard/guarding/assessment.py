"""One round of the watchdog's work: from the observers to evidence, findings and a report."""

from __future__ import annotations

import functools
import os
import platform
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeVar

import nbguard
from nbguard.actions.action import Action, Findings
from nbguard.agent.facts import describe, frames_from
from nbguard.diagnoses.core.diagnosis import traits_of
from nbguard.diagnoses.core.engine import diagnose
from nbguard.diagnoses.core.status import (
    exception_words,
    gpu_note,
    loader_statuses,
    memory_figures,
    rank_0_alerts,
    rank_statuses,
)
from nbguard.diagnoses.core.whereabouts import status_words
from nbguard.gather.observer import Moment, Observer, Poll
from nbguard.guarding.history import History
from nbguard.guarding.pace import Pace
from nbguard.logs.tracebacks import unwrap
from nbguard.model.evidence import Evidence, Limits, Training
from nbguard.model.process import Process
from nbguard.model.report import Report, State
from nbguard.patterns import waits
from nbguard.run.scene import Scene

T = TypeVar("T")
Part = TypeVar("Part", bound=Observer | Action)
_CORES = os.cpu_count() or 1


def each(parts: Iterable[Part], step: str, call: Callable[[Part], T]) -> list[T | None]:
    """Call `call` on each observer or action, and return the results. One that fails gives None."""
    return [part.scene.faults.attempt(part.name, step, functools.partial(call, part), None) for part in parts]


def through(parts: Iterable[Part], step: str, value: T, call: Callable[[Part, T], T]) -> T:
    """Pass `value` through each observer or action in turn. One that fails leaves it unchanged."""
    for part in parts:
        value = part.scene.faults.attempt(part.name, step, functools.partial(call, part, value), value)
    return value


class Assessor:
    """Decides when to assess the run, and makes each assessment's report."""

    def __init__(self, scene: Scene, observers: list[Observer], actions: list[Action]) -> None:
        self._scene = scene
        self._observers = observers
        self._actions = actions
        self.evidence = Evidence()
        self.pace = Pace()
        self._history = History()
        self._paused = False  # the cell waits for a person, at `input()` or in a debugger

    def may_rest(self) -> bool:
        """Whether this tick may skip its poll, because all is calm and batches are flowing."""
        scene = self._scene
        silence = time.perf_counter() - scene.tap.latest.last_seen
        return not scene.stacks_wanted_by and self.pace.may_rest(scene.clock.advance(self._paused), silence)

    def is_due(self) -> bool:
        """Poll the observers and actions, and return whether an assessment is due."""
        scene = self._scene
        poll = Poll(scene.clock.advance(self._paused), cpu=time.process_time())
        each(self._observers, "poll", lambda observer: observer.poll(poll))
        asked = any(each(self._actions, "is_pending", lambda action: action.is_pending()))
        poll.news |= asked or self._paused or bool(scene.stacks_wanted_by)
        return self.pace.wants_assessment(poll, scene.options.timeout)

    def _gather(self, moment: Moment) -> tuple[Evidence, Findings]:
        """Gather evidence and diagnose it. If the findings lead to more evidence, diagnose again."""
        observers = self._observers
        error = moment.error
        attempt = self._scene.faults.attempt
        first = through(observers, "observe", self._start(error), lambda o, seen: o.observe(seen, moment))
        if isinstance(error, Exception):
            first = through(observers, "on_error", first, lambda o, seen: o.on_error(seen, error))
        if self._scene.context.plain:
            return first, ()
        found = diagnose(first, attempt)
        if not found:
            return first, found
        traits = {finding: traits_of(finding) for finding in found}
        full = through(observers, "follow_up", first, lambda o, seen: o.follow_up(seen, traits, moment))
        if full is not first:
            found = diagnose(full, attempt)
        return full, found

    def assess(self, state: State, error: BaseException | None) -> Report:
        scene = self._scene
        actions = self._actions
        final = state != "running"
        self._paused = not final and waits.with_a_person(frames_from(scene.top_frame()))
        now = scene.clock.advance(self._paused)
        self.pace.assessed(now)
        each(actions, "before_assessing", lambda action: action.before_assessing())
        evidence, findings = self._gather(Moment(now, final, error))
        self.evidence = evidence
        findings = through(actions, "consider", findings, lambda a, found: a.consider(found, evidence, state))
        findings = self._history.update(findings, now, evidence.delivered, state)
        findings = through(actions, "amend", findings, lambda a, found: a.amend(found, state))
        return Report(
            findings=findings,
            state=state,
            elapsed=evidence.elapsed,
            loaders=loader_statuses(evidence.loaders, evidence.waits.where, findings),
            progress=evidence.training.progress,
            noise=evidence.stderr.noise,
            environment=environment(),
            ranks=rank_statuses(evidence.distributed),
            rank_0_alerts=rank_0_alerts(evidence.distributed, findings),
            gpus=evidence.gpu.devices,
            gpu_note=gpu_note(evidence.gpu),
            where=scene.faults.attempt("status line", "where", lambda: status_words(evidence), ""),
            error=exception_words(evidence.error) if evidence.error else "",
            checkpoint=evidence.training.checkpoint,
            memory=memory_figures(evidence.host, findings),
            rank=evidence.distributed.place.rank if evidence.distributed.place else None,
        )

    def _start(self, error: BaseException | None) -> Evidence:
        """Return the evidence that the observers start from.

        Readings that fail when the host is at a limit keep their last value. None of them times a wait.
        """
        scene = self._scene
        last = self.evidence
        return Evidence(
            cell=scene.context.whole_cell,
            block_options=tuple(sorted(scene.block_options)),
            elapsed=round(scene.clock.elapsed, 2),
            limits=Limits(timeout=scene.options.timeout),
            kernel=Process(os.getpid()),
            delivered=scene.progress.delivered,
            error=scene.sources.error(unwrap(describe(error))) if isinstance(error, Exception) else None,
            cores=_CORES,
            host=last.host,
            training=Training(checkpoint=scene.checkpoint()),
            gpu=replace(last.gpu, wait=None),
        )


def environment() -> str:
    """Return the versions and the platform, in one line for a bug report."""
    torch = getattr(sys.modules.get("torch"), "__version__", "not imported")
    return f"nbguard {nbguard.__version__}, Python {platform.python_version()}, torch {torch}, {sys.platform}"
