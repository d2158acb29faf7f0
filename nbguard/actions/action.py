"""The shape of an action. The guard holds a list of them, and knows none by name."""

from __future__ import annotations

from collections.abc import Callable

from nbguard.model.evidence import Evidence
from nbguard.model.report import Finding, Report, State
from nbguard.run.scene import Scene

Findings = tuple[Finding, ...]
Handler = Callable[[], tuple[bool, str]]  # gives whether it was done, and a sentence for the user


class Action:
    """In the order of these methods. A fault in any of them switches off only that one."""

    name = ""  # in a notice

    def __init__(self, scene: Scene, commands: dict[str, Handler]) -> None:
        """`commands` is shared by all. An action adds those that the sidebar may ask of it."""
        self.scene = scene

    def configure(self) -> None:
        """The scene's options are new."""

    def open(self) -> None:
        """Before the cell runs, in its thread."""

    def begin(self) -> None:
        """Once the guard is whole and has its options. What this raises goes into the cell."""

    def is_pending(self) -> bool:
        """At every tick: whether it needs an assessment."""
        return False

    def before_assessing(self) -> None:
        """Note what the evidence will be true of."""

    def consider(self, findings: Findings, evidence: Evidence, state: State) -> Findings:
        """Today's findings, less those that it deals with itself."""
        return findings

    def amend(self, findings: Findings, state: State) -> Findings:
        """The report's findings, with what it has done."""
        return findings

    def act(self, report: Report, evidence: Evidence) -> None:
        """In the watchdog's thread, once the report is out."""

    def end(self, error: BaseException | None) -> None:
        """The cell is over. In its thread, before anything is closed."""

    def close(self) -> None:
        """Undo `open`."""

    def conclude(self, report: Report, error: BaseException | None) -> Report:
        """In the cell's thread, with the final report."""
        return report
