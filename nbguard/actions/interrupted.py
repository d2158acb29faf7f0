"""A hang that an interrupt has ended did not pass by itself, even if the cell caught that interrupt."""

from __future__ import annotations

from dataclasses import replace

from nbguard.actions.action import Action, Findings
from nbguard.diagnoses.core.diagnosis import has, order
from nbguard.model.evidence import Evidence
from nbguard.model.report import Report, State
from nbguard.model.traits import Trait

_LEAVING_S = 30.0  # torch gives each stuck worker 5 s to end


class CaughtInterrupt(Action):
    name = "account of interrupts"
    _interrupted_at: float | None = None
    _hangs: Findings = ()  # as of the last assessment
    _delivered = 0
    _cut: tuple[Findings, int, float] = (), 0, 0.0  # those at the interrupt, the batches by then, and when

    def consider(self, findings: Findings, evidence: Evidence, state: State) -> Findings:
        if self.scene.interrupted_at != self._interrupted_at:
            self._interrupted_at = self.scene.interrupted_at
            if self._hangs:
                self._cut = self._hangs, self._delivered, self.scene.clock.now
        self._hangs = tuple(finding for finding in findings if finding.alarm and has(finding, Trait.STALL))
        self._delivered = evidence.delivered
        return findings

    def _went_on(self) -> bool:
        _, delivered, at = self._cut
        return self.scene.progress.delivered != delivered or self.scene.clock.now - at > _LEAVING_S

    def amend(self, findings: Findings, state: State) -> Findings:
        still = {finding.code for finding in self._hangs if state == "running"}
        cut = {
            finding.code: replace(finding, stop="") for finding in self._cut[0] if finding.code not in still
        }
        if not cut:
            return findings
        if state == "running" or self._went_on():
            alarms = {finding.code for finding in findings if finding.alarm and state != "running"}
            cut = {
                code: replace(
                    finding, severity="note", title=f"Interrupted, and the cell went on: {finding.title}"
                )
                for code, finding in cut.items()
                if code not in alarms
            }
        return tuple(sorted([*cut.values(), *(each for each in findings if each.code not in cut)], key=order))

    def conclude(self, report: Report, error: BaseException | None) -> Report:
        caught = report.state == "finished" and self._cut[0] and not self._went_on()
        return replace(report, state="interrupted") if caught else report
