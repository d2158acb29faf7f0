"""The reminder: a few lines at the end of a long output, about an alarm whose card is out of sight."""

from __future__ import annotations

import time
import uuid

from nbguard.model.report import Report, Severity
from nbguard.notebook.iopub import Content
from nbguard.notebook.outputs import Outputs
from nbguard.views import html
from nbguard.views.text import printable

_BLANK = {"text/plain": "", "text/html": ""}  # an output cannot be removed
_STILL_BAR_S = 3.0  # a bar that has not moved for this long is not about to end
_WAIT_FOR_BAR_S = 10.0  # after this, a bar that still moves is drawn again below the reminder


def _data(report: Report) -> Content:
    finding = report.alarms[0]
    line = f"nbguard {finding.severity.upper()} [{finding.code}] {finding.title} (more is above)"
    return {"text/plain": printable(" ".join(line.split())), "text/html": html.brief(report)}


class Reminder:
    """One cell's reminder. Only the thread that sends the kernel's outputs may use it."""

    def __init__(self, outputs: Outputs) -> None:
        self._outputs = outputs
        self._id = ""  # of the reminder that is on screen and not blank
        self._data: Content = {}
        self._told: set[tuple[str, Severity]] = set()  # the present alarms that have had a reminder
        self._waiting_since: float | None = None

    @property
    def waits(self) -> bool:
        """Whether a reminder is due, and waits for a progress bar to end."""
        return self._waiting_since is not None

    def note_new_card(self) -> None:
        self._blank()
        self._told = set()

    def follow(self, report: Report) -> None:
        """Add, update or blank the reminder of a running cell."""
        outputs = self._outputs
        alarms = {(finding.code, finding.severity) for finding in report.alarms}
        self._told &= alarms
        self._update(report)
        if self._id and not outputs.hides(self._id):
            self._told = alarms
        if alarms <= self._told or not outputs.hides_card or outputs.clears_next:
            self._waiting_since = None
            return
        now = time.monotonic()
        if self._waiting_since is None:
            self._waiting_since = now
        if outputs.open_line_age >= _STILL_BAR_S or now - self._waiting_since >= _WAIT_FOR_BAR_S:
            self._add(report, last=False)
            self._told = alarms
            self._waiting_since = None

    def end(self, report: Report, panel_follows: bool) -> None:
        """Leave the finding at the end of the output, unless the panel is there."""
        outputs = self._outputs
        if panel_follows:
            self._blank()
            return
        self._update(report)
        is_at_the_end = self._id and outputs.is_last(self._id)
        if report.alarms and outputs.hides_card and not is_at_the_end and not outputs.clears_next:
            self._add(report, last=True)

    def _content(self) -> Content:
        return {
            "data": self._data,
            "metadata": {"nbguard": "reminder"},
            "transient": {"display_id": self._id},
        }

    def _add(self, report: Report, last: bool) -> None:
        self._blank()
        self._id = uuid.uuid4().hex
        self._data = _data(report)
        self._outputs.add(self._content(), last)

    def _update(self, report: Report) -> None:
        if not (report.alarms and self._outputs.has(self._id)):
            self._blank()
        elif (data := _data(report)) != self._data:
            self._data = data
            self._outputs.update(self._content())

    def _blank(self) -> None:
        if self._outputs.has(self._id):
            self._data = _BLANK
            self._outputs.update(self._content())
        self._id = ""
