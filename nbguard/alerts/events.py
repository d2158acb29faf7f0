"""Decide which of a running cell's troubles are worth a message, and when. Time here is a number."""

from __future__ import annotations

from nbguard.alerts.message import Event
from nbguard.diagnoses.core.status import verdict
from nbguard.model.report import Report

SETTLED_S = 3.0  # an alarm must last this long, so that one which ends the cell gives only one message
STOPPING_S = 10.0  # the same, for an alarm for which nbguard may be stopping the cell
CLEARED_S = 2.0  # a hang must be gone for this long
WITNESSED_S = 8.0  # the sender must itself have been awake for this much of a freeze
AFTER_INTERRUPT_S = 30.0  # whatever happens this soon after the user's interrupt is their own doing


class Events:
    """Follows one cell through its reports. A *hang* is an alarm that says that it is stuck or frozen."""

    def __init__(self) -> None:
        self.hangs = False  # a hang has been told, and has not cleared
        self._told: set[str] = set()  # the codes of the other alarms that have been told
        self._pending: tuple[Event, str] | None = None  # an event that may be told soon, with its code
        self._since = 0.0

    def see(
        self, report: Report, now: float, *, may_tell: bool, silent_for: float, since_interrupt: float
    ) -> Event | None:
        """Return the event to tell now, if any.

        `may_tell` is False in a cell's first minute: what still lasts after it is told then. `silent_for`
        is how long the sender has seen no heartbeat, without any time in which the machine slept.
        """
        if since_interrupt < AFTER_INTERRUPT_S:
            self.hangs = self.hangs and _hang_in(report) is not None
            self._pending = None
            return None
        pending = self._news_in(report)
        if pending != self._pending:
            self._pending = pending
            self._since = now
        if pending is None or not may_tell:
            return None
        event, code = pending
        if event == "frozen":
            is_ripe = silent_for >= WITNESSED_S
        else:
            is_ripe = now - self._since >= _patience(event, report)
        if not is_ripe:
            return None
        if event == "warning":
            self._told.add(code)
        else:
            self.hangs = event != "cleared"
        return event

    def _news_in(self, report: Report) -> tuple[Event, str] | None:
        """Return what the report shows that the user has not been told."""
        if hang := _hang_in(report):
            return None if self.hangs else (hang, "")
        if self.hangs:
            return None if report.retrying else ("cleared", "")
        for finding in report.alarms:
            if finding.code not in self._told:
                return "warning", finding.code
        return None

    @property
    def code(self) -> str:
        """The code of the alarm that the latest warning is about."""
        return self._pending[1] if self._pending else ""


def _hang_in(report: Report) -> Event | None:
    word = verdict(report)
    if word == "frozen":
        return "frozen"
    return "stuck" if word == "stuck" else None


def _patience(event: Event, report: Report) -> float:
    if event == "cleared":
        return CLEARED_S
    return STOPPING_S if any(finding.stop for finding in report.alarms) else SETTLED_S
