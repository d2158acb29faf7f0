"""One round of the watchdog's work: evidence, then findings, then the report and the record."""

from __future__ import annotations

import os
import platform
import sys
import time
from dataclasses import replace

import nbguard
from nbguard import rules
from nbguard.agent.facts import chain, describe
from nbguard.logs.fold import Folder
from nbguard.logs.last_words import last_words
from nbguard.logs.tracebacks import unwrap
from nbguard.model.evidence import Evidence
from nbguard.model.report import Finding, Report, State
from nbguard.probes.sources import Sources
from nbguard.rules import limits
from nbguard.rules.status import gpu_note, loader_statuses, rank_statuses
from nbguard.watch.clock import RunClock
from nbguard.watch.collector import Collector
from nbguard.watch.ledger import Ledger
from nbguard.watch.pace import Pace
from nbguard.watch.recovery import Recoverer

_CORES = os.cpu_count() or 1


class Assessor:
    def __init__(self, collector: Collector, recoverer: Recoverer, sources: Sources, cell: str) -> None:
        self.clock, self.ledger = RunClock(), Ledger()
        self.evidence = Evidence(cell=cell, cores=_CORES)
        self.reason_to_stop: Finding | None = None
        self.pace, self._paused = Pace(), False
        self.interrupted_at: float | None = None
        self._collector, self._recoverer, self._sources = collector, recoverer, sources

    def wants_look(self, timeout: float | None) -> bool:
        return self._paused or self.pace.wants_look(
            self._collector.glance(self.clock.advance(), timeout), timeout
        )

    def assess(
        self, state: State, error: BaseException | None, timeout: float | None, stderr: Folder
    ) -> Report:
        collector, sources, final = self._collector, self._sources, state != "running"
        self.reason_to_stop = None
        self._paused = not final and collector.cell.with_a_person()
        now = self.clock.advance(self._paused)
        self.pace.looked(now)
        known = replace(
            self.evidence,
            elapsed=round(self.clock.elapsed, 2),
            timeout=timeout,
            error=sources.error(unwrap(describe(error))) if isinstance(error, Exception) else None,
            interrupted_ago=self._interrupted_ago(error),
            printed=tuple(map(sources.error, stderr.errors)),
        )
        self._recoverer.before_looking()
        evidence = collector.collect(now, known, final)
        if stderr.asserts:
            evidence = replace(evidence, gpu=replace(evidence.gpu, asserts=tuple(stderr.asserts)))
        if any(rank.death for rank in evidence.ranks):
            evidence = replace(evidence, last_words=(*stderr.timeouts, *last_words(stderr.tail)))
        if isinstance(error, Exception):
            evidence = collector.examine(evidence, error)
        current = rules.diagnose(evidence)
        if any(finding.code in limits.ADVICE for finding in current):
            host = collector.find_holders(now, evidence.host, error, final)
            evidence = replace(evidence, host=host)
            current = rules.diagnose(evidence)
        self.evidence = evidence
        current = self._recoverer.consider(current, evidence, final)
        self.reason_to_stop = next((finding for finding in current if finding.stop), None)
        findings = self.ledger.update(current, now, collector.progress, state)
        findings = self._recoverer.with_notes(findings)
        statuses = loader_statuses(evidence, findings)
        return Report(
            findings,
            state,
            evidence.elapsed,
            statuses,
            environment=_environment(),
            ranks=rank_statuses(evidence),
            gpus=evidence.gpu.devices,
            gpu_note=gpu_note(evidence.gpu),
            rank=evidence.place.rank if evidence.place else None,
        )

    def _interrupted_ago(self, error: BaseException | None) -> float | None:
        if any(isinstance(each, KeyboardInterrupt) for each in chain(error)):
            return 0.0
        return self.interrupted_at and time.monotonic() - self.interrupted_at


def _environment() -> str:
    torch = getattr(sys.modules.get("torch"), "__version__", "not imported")
    return f"nbguard {nbguard.__version__}, Python {platform.python_version()}, torch {torch}, {sys.platform}"
