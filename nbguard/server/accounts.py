"""An *account* is what a cell should show of a run whose kernel can no longer update its card."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nbguard.model.kernel import KernelStatus
from nbguard.model.report import Report
from nbguard.record import layout
from nbguard.record.reading import Record
from nbguard.views.bundle import bundle

CHANGED = (
    "This cell has changed: its text is not the text that was running when the kernel died. "
    "The lines in this report are from the text that ran."
)


@dataclass(frozen=True)
class Account:
    report: Report | None
    known: bool = True  # if False, no record is left, and this is the cell's old report marked as ended
    cell_id: str = ""
    source: str = ""  # finds the cell in a notebook that keeps no ids
    age: float = 0
    changed: bool = False  # the kernel died, and the cell's text is no longer the text that ran

    def for_cell(self, source: str) -> Account:
        """Return the account for a cell that now has this text. A death says so if another text ran."""
        if self.report is None or self.report.state != "died" or not self.source:
            return self
        if source[: layout.LONGEST_CELL].strip() == self.source[: layout.LONGEST_CELL].strip():
            return self
        report = replace(self.report, notices=(CHANGED, *self.report.notices))
        return replace(self, report=report, changed=True)

    def after_line(self, last_shown: str | None) -> Account:
        """Return the account with only those printed lines that a page has missed.

        `last_shown` is the last line that the page has, or None if it has seen them all.
        """
        if self.report is None:
            return self
        printed = self.report.printed
        if last_shown is None:
            printed = ()
        elif printed.count(last_shown) == 1:
            printed = printed[printed.index(last_shown) + 1 :]
        return replace(self, report=replace(self.report, printed=printed))

    def to_json(self) -> dict[str, Any]:
        facts = {name: value for name, value in vars(self).items() if name != "report"}
        card = bundle(self.report) if self.report else None
        return facts | {"card": card}


def of_status(status: KernelStatus, folder: Path | None, source: str = "") -> Account:
    with contextlib.suppress(OSError, ValueError):
        if folder:
            record = Record(folder)
            if record.in_a_cell:
                source = record.source
    return Account(status.report, cell_id=status.cell_id, source=source, age=status.age)


def of_outcome(folder: Path, run: str) -> Account | None:
    with contextlib.suppress(OSError, ValueError):
        if report := Record(folder).outcome(int(run.rpartition(".")[2])):
            return Account(report)
    return None


def unknown(shown: Report | None) -> Account:
    """Mark the report that a cell shows as ended. Keep its findings, and drop its live figures."""
    if shown is None:
        return Account(None, known=False)
    loaders = tuple(replace(each, rate=0, wait_share=0, workers=()) for each in shown.loaders)
    findings = tuple(each for each in shown.findings if not each.retrying)
    ended = replace(
        shown, state="ended", findings=findings, loaders=loaders, ranks=(), gpus=(), where="", memory=()
    )
    return Account(ended, known=False)
