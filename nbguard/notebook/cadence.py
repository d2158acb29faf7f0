"""Decide when a card is updated. A server with no browser keeps every update, so a long run sends few."""

from __future__ import annotations

from nbguard.model.report import Report

_HEALTHY_EVERY_S = 0.9
_ALARMED_EVERY_S = 5.0  # each update undoes a selection, and can swallow a click on Stop
# The next report can be 2.4 s later still, and the card calls itself out of date after 20 s.
_SLOWEST_S = 13.0
_SHARE_OF_AGE = 1 / 100  # so the first minutes have every update


class Cadence:
    def __init__(self) -> None:
        self._gist: object = None  # of the last report that was sent
        self._sent_at = 0.0
        self._alarms: object = None
        self._alarms_since = 0.0

    def takes(self, report: Report, now: float) -> bool:
        """Return whether to send this report, and if so count it as sent. News is always sent."""
        alarms = [(finding.code, finding.severity) for finding in report.alarms]
        if alarms != self._alarms:
            self._alarms = alarms
            self._alarms_since = now
        fastest = _ALARMED_EVERY_S if alarms else _HEALTHY_EVERY_S
        every = max(fastest, min(_SLOWEST_S, (now - self._alarms_since) * _SHARE_OF_AGE))
        if report.gist == self._gist and now - self._sent_at < every:
            return False
        self._gist = report.gist
        self._sent_at = now
        return True
