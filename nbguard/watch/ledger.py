"""Findings over time: an alarm that passes becomes a note, and a stop's reason is kept."""

from __future__ import annotations

from dataclasses import replace

from nbguard.model.report import Finding
from nbguard.rules import rank

_PASSED_S = 3.0  # without the finding, where no batch shows that work has resumed


class Ledger:
    def __init__(self) -> None:
        self._seen: dict[str, tuple[Finding, float, int]] = {}  # by code: when, and at what progress
        self._pinned: Finding | None = None

    def pin(self, finding: Finding) -> None:
        """Stopping destroys the evidence, so the finding stays as it was."""
        self._pinned = finding

    def update(
        self, current: tuple[Finding, ...], now: float, progress: int, finished: bool = False
    ) -> tuple[Finding, ...]:
        """`finished`: the cell has ended without an error."""
        findings = {finding.code: finding for finding in current}
        for code, (finding, at, before) in self._seen.items():
            if code in findings and findings[code].alarm:
                continue
            # A forecast comes and goes with each reading, so progress alone does not clear it.
            resumed = progress != before and finding.code.endswith("-stuck")
            passed = finished or resumed or now - at >= _PASSED_S
            findings[code] = _resolved(finding) if passed else replace(finding, stop="")
        self._seen.update((finding.code, (finding, now, progress)) for finding in current if finding.alarm)
        if pinned := self._pinned:
            findings.pop(pinned.code, None)
        return (*([pinned] if pinned else []), *sorted(findings.values(), key=rank))


def _resolved(finding: Finding) -> Finding:
    return replace(finding, severity="note", title=f"Passed, and the run went on: {finding.title}", stop="")
