"""Have a cell's troubles and its end sent to the user's addresses. With none set, nothing is imported."""

from __future__ import annotations

import os
import time
from typing import TYPE_CHECKING

from nbguard.actions.action import Action, Handler
from nbguard.model.evidence import Evidence
from nbguard.model.report import Report
from nbguard.record.place import may_have_addresses
from nbguard.run.scene import Scene

if TYPE_CHECKING:
    from nbguard.alerts.cell import CellAlerts

_REFRESH_S = 10.0  # an address that is added or removed while a cell runs counts after this long


def _speaks_for_itself(scene: Scene) -> bool:
    """Whether this guard alerts. A cell speaks for the processes that it starts, and rank 0 for the rest."""
    is_a_later_rank = "WORLD_SIZE" in os.environ and os.getenv("RANK", "0") != "0"
    return scene.context.program is None and not is_a_later_rank


class Alert(Action):
    name = "alerting"

    def __init__(self, scene: Scene, commands: dict[str, Handler]) -> None:
        self.scene = scene
        self._first = scene.options.notify
        self._notify = scene.options.notify
        self._alerts: CellAlerts | None = None
        self._refreshed_at: float | None = None

    def configure(self) -> None:
        # The choice of a `with` block inside a guard holds after the block, since the end is what is told.
        given = self.scene.options.notify
        if given not in (self._first, self._notify, None):
            self._notify = given
            if self._refreshed_at is not None and self.scene.running:
                self._refresh()

    def open(self) -> None:
        self._refresh()

    def _refresh(self) -> None:
        self._refreshed_at = time.monotonic()
        is_wanted = self._notify or (self._notify is None and may_have_addresses())
        if self._alerts is None and is_wanted and _speaks_for_itself(self.scene):
            from nbguard.alerts.cell import CellAlerts

            self._alerts = CellAlerts(self.scene)
        if self._alerts:
            self._alerts.refresh(self._notify)

    def act(self, report: Report, evidence: Evidence) -> None:
        if time.monotonic() - (self._refreshed_at or 0) >= _REFRESH_S:
            self._refresh()
        self._show_notices(report)

    def _show_notices(self, report: Report) -> None:
        if self._alerts and (self.scene.surface.always or report.trains or report.findings):
            self._alerts.show_notices()

    def end(self, error: BaseException | None) -> None:
        if self._alerts:
            self._alerts.closing()

    def conclude(self, report: Report, error: BaseException | None) -> Report:
        self._show_notices(report)
        return report

    def after_all(self, report: Report, error: BaseException | None) -> None:
        if self._alerts:
            self._alerts.end(report, error)
