"""One guard's dealings with the sender, in the kernel: what to watch, and what to say at the end."""

from __future__ import annotations

import time
from dataclasses import replace

from nbguard.alerts import addresses, late_notices, launching, link, notices
from nbguard.alerts.events import AFTER_INTERRUPT_S
from nbguard.alerts.link import Link, Watch
from nbguard.alerts.message import Event, Message, Subject, compose
from nbguard.model.codec import FormatError
from nbguard.model.report import Report
from nbguard.run.cell_context import Page
from nbguard.run.scene import Scene

QUIET_S = 60.0  # without --notify, a cell sends nothing until it has run for this long
_NO_SENDER = "nbguard cannot start the process that sends alerts. To find out why, run %nbguard notify test."
_said: set[str] = set()  # the problems with the set-up that a card has shown


class CellAlerts:
    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        running = next(iter(scene.context.cells(lambda file: True)), None)
        self._has_front_end = isinstance(scene.surface, Page)
        name = scene.context.name or ("Your notebook" if self._has_front_end else "IPython")
        self._subject = Subject(name, running.label if running else "")
        self._began = time.time() - scene.clock.elapsed
        self._link: Link | None = None
        self._watch: Watch | None = None
        self._notify: bool | None = None
        self._problem = ""  # why no alerts can be sent

    def refresh(self, notify: bool | None) -> None:
        """Take up the option and the addresses as they are now. Both may change while a cell runs."""
        self._notify = notify
        self._problem = ""
        found = []
        try:
            found = addresses.in_use()
        except FormatError as error:
            self._problem = f"nbguard sends no alerts. {error}"
        if notify and not (found or self._problem):
            self._problem = (
                "No address is set, so no alert will be sent. To add one, run %nbguard notify add."
            )
        if (found or notify) and (missing := launching.missing_apprise()):
            self._problem = f"{self._problem} {missing}".strip()
        if found and not self._problem and notify is not False:
            self._follow(found)
        elif self._link:
            self._watch = None
            self._link.end(None)
            if not found:
                self._link.forget_addresses()

    def _follow(self, found: list[addresses.Address]) -> None:
        record = self._scene.record
        self._watch = Watch(
            subject=self._subject,
            record=str(record.folder) if record else "",
            began=self._began,
            quiet_for=0 if self._notify else QUIET_S,
            has_front_end=self._has_front_end,
        )
        self._link = link.of_this_process()
        if not self._link.watch(self._watch, found):
            self._problem = _NO_SENDER

    def show_notices(self) -> None:
        """Add to the report what the user must know. Call this only if the report will be shown."""
        notify = self._scene.faults.notify
        if self._problem and self._notify is not False and (self._notify or self._problem not in _said):
            _said.add(self._problem)
            notify(self._problem)
        if self._link:
            for notice in notices.take(self._link.notices, self._link.pid):
                notify(notice)

    def closing(self) -> None:
        if self._link:
            self._link.closing()

    def end(self, report: Report, error: BaseException | None) -> None:
        """Tell the sender that the guard has ended, with the message to send, if one is due."""
        if not (self._link and self._watch):
            return
        message = None
        try:
            if self._scene.clock.elapsed >= self._watch.quiet_for:
                self._link.has_alerted = True
                message = self._last_message(report, error)
        finally:
            self._link.end(message)
        if message and self._has_front_end and getattr(self._scene.surface, "shown", False):
            late_notices.await_them(self._link, self._scene.surface, report)

    def _last_message(self, report: Report, error: BaseException | None) -> Message | None:
        if report.rank or self._was_the_users_doing(report):
            return None
        report = replace(report, elapsed=self._scene.clock.elapsed)
        event: Event = "failed"
        remark = ""
        if report.state == "finished" or (isinstance(error, SystemExit) and not error.code):
            event = "finished"
        elif report.state == "stopped":
            event = "stopped"
            has_a_cause = any(finding.alarm or finding.stop for finding in report.findings)
            if not has_a_cause and type(error).__module__ == "nbguard":  # so these words are our own
                remark = str(error).partition("\n")[0]
        elif isinstance(error, SystemExit):
            remark = "It called sys.exit() with an error."
        return compose(event, self._subject, report, remark)

    def _was_the_users_doing(self, report: Report) -> bool:
        """Whether the user has ended the cell, even if it caught their interrupt and then left by itself."""
        scene = self._scene
        if report.state == "interrupted" or scene.context.leaving():
            return True
        if report.state == "stopped" and scene.stop_asked_at is not None:
            return True
        asked = [at for at in (scene.interrupted_at, scene.stop_asked_at) if at is not None]
        return any(time.monotonic() - at < AFTER_INTERRUPT_S for at in asked)
