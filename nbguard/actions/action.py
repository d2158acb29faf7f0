"""The base class of actions. The guard holds a list of them, and knows none by name.

An action is something that the guard does about its findings, such as stopping the cell.
"""

from __future__ import annotations

from collections.abc import Callable

from nbguard.model.evidence import Evidence
from nbguard.model.report import Finding, Report, State
from nbguard.run.scene import Scene

Findings = tuple[Finding, ...]
Handler = Callable[[], tuple[bool, str]]  # returns whether it was done, and a sentence for the user


class Action:
    """One thing that a guard can do. Its methods are called in the order in which they are written.

    A fault in any of them switches off only that one.
    """

    name = ""  # what a notice of its failure calls it

    def __init__(self, scene: Scene, commands: dict[str, Handler]) -> None:
        """`commands` is shared by all. An action adds those that the sidebar may ask of it."""
        self.scene = scene

    def configure(self) -> None:
        """Take up the scene's options, which have just been set."""

    def open(self) -> None:
        """Set up, in the cell's thread, before the cell runs."""

    def begin(self) -> None:
        """Start, once the guard is complete and has its options. What this raises goes into the cell."""

    def is_pending(self) -> bool:
        """Return whether it needs an assessment. This is asked at every tick."""
        return False

    def before_assessing(self) -> None:
        """Note the state of the run just before evidence is gathered, to tell later if it has changed."""

    def consider(self, findings: Findings, evidence: Evidence, state: State) -> Findings:
        """Return this assessment's findings, without those that it deals with itself."""
        return findings

    def amend(self, findings: Findings, state: State) -> Findings:
        """Return the report's findings, changed to say what it has done."""
        return findings

    def act(self, report: Report, evidence: Evidence) -> None:
        """Act on a report that has just been shown. This runs in the watchdog's thread."""

    def end(self, error: BaseException | None) -> None:
        """Take note that the cell is over. This runs in the cell's thread, before anything is closed."""

    def close(self) -> None:
        """Undo `open`."""

    def conclude(self, report: Report, error: BaseException | None) -> Report:
        """Return the final report, with any changes. This runs in the cell's thread."""
        return report

    def after_all(self, report: Report, error: BaseException | None) -> None:
        """Take note of the final report. Unlike `conclude`, this is called even if nobody will see it."""
