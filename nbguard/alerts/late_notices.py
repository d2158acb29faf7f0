"""Add a notice to the card of a cell that has ended, if its last alert then cannot be sent."""

from __future__ import annotations

import threading
import time
from dataclasses import replace

from nbguard.alerts import notices
from nbguard.alerts.link import Link
from nbguard.log import optional
from nbguard.model.report import Report
from nbguard.run.cell_context import Surface

_LONGEST_S = 120.0  # a sender has given up by then
_LOOK_EVERY_S = 1.0
_superseded = threading.Event()


def await_them(link: Link, card: Surface, report: Report) -> None:
    """Look for notices in a thread, for a while. Only the card of the latest alert is kept up to date."""
    global _superseded
    _superseded.set()
    _superseded = threading.Event()
    arguments = link, card, report, _superseded
    threading.Thread(target=_look, args=arguments, name="nbguard-notices", daemon=True).start()


def _look(link: Link, card: Surface, report: Report, superseded: threading.Event) -> None:
    deadline = time.monotonic() + _LONGEST_S
    with optional("Showing a late notice"):
        while not superseded.wait(_LOOK_EVERY_S) and time.monotonic() < deadline:
            said = {notice.partition("(")[0] for notice in report.notices}
            left = notices.take(link.notices, link.pid)
            if new := [notice for notice in left if notice.partition("(")[0] not in said]:
                report = replace(report, notices=(*report.notices, *new))
                card.show(report)
