"""Findings over time: an alarm that passes becomes a note, and a stop's reason is kept."""

from __future__ import annotations

from dataclasses import replace

from nbguard.model.report import Finding, State
from nbguard.rules import rank

_PASSED_S = 3.0  # without the finding, where no batch shows that work has resumed
_LEAKS = {"too-many-open-files": "Open files", "shared-memory-full": "Shared memory"}


class Ledger:
    def __init__(self) -> None:
        self._seen: dict[str, tuple[Finding, float, int]] = {}  # by code: when, and at what progress
        self._pinned: tuple[Finding, float, int] | None = None

    def pin(self, finding: Finding, now: float, progress: int) -> None:
        """Stopping destroys the evidence, so the finding stays as it was."""
        self._pinned = finding, now, progress

    def update(
        self, current: tuple[Finding, ...], now: float, progress: int, state: State = "running"
    ) -> tuple[Finding, ...]:
        finished = state == "finished"
        self._seen.update((finding.code, (finding, now, progress)) for finding in current if finding.alarm)
        findings = {finding.code: finding for finding in current if not (finished and finding.forecast)}
        for code, (finding, at, before) in self._seen.items():
            if code in findings and findings[code].alarm:
                continue
            # A forecast comes and goes with each reading, so progress alone does not clear it.
            resumed = progress != before and finding.code.endswith("-stuck")
            if not (finished or resumed or now - at >= _PASSED_S):
                findings[code] = replace(finding, stop="")
            elif not finding.forecast or code in _LEAKS:  # memory that levels off was only a cache
                findings[code] = _resolved(finding)
        if self._pinned:
            pinned, at, before = self._pinned
            unwinding = state == "running" and progress == before and now - at < _PASSED_S
            if state == "stopped" or unwinding:
                findings.pop(pinned.code, None)
                return pinned, *sorted(findings.values(), key=rank)
            if not (pinned.code in findings and findings[pinned.code].alarm):
                findings[pinned.code] = _note(pinned, f"Stopped, and the cell went on: {pinned.title}")
        return tuple(sorted(findings.values(), key=rank))


def _note(finding: Finding, title: str) -> Finding:
    return replace(finding, severity="note", title=title, stop="")


def _resolved(finding: Finding) -> Finding:
    if not finding.forecast:
        return _note(finding, f"Passed, and the run went on: {finding.title}")
    note = _note(finding, f"{_LEAKS[finding.code]} rose for a while, and did not run out")
    return replace(note, evidence=finding.evidence[1:], forecast=False)
