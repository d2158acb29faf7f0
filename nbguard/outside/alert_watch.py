"""Follow one guarded cell for the sender of alerts, through its flight record."""

from __future__ import annotations

import contextlib
import time
from dataclasses import replace
from pathlib import Path

from nbguard.alerts.events import Events
from nbguard.alerts.link import Watch
from nbguard.alerts.message import Message, compose
from nbguard.log import optional
from nbguard.model.report import Report
from nbguard.outside.postmortem import post_mortem, without_record
from nbguard.outside.status_reader import StatusReader
from nbguard.probes import freeze_probe
from nbguard.record import layout
from nbguard.record.reading import Record

_LONGEST_STEP_S = 3.0  # a longer gap between two looks means that the machine has slept
_EXIT_CODE_S = 4.0  # Jupyter's server collects an exit code within 3 s
_LAST_WORDS_S = 0.6  # the companion reads stderr for a moment after a death
_HEAD_START_S = 30.0  # looks begin this long before a cell may alert


class CellWatch:
    def __init__(self, watch: Watch) -> None:
        self.watch = watch
        self.report = Report()  # the latest
        self.is_closing = False  # the kernel is making the last report, and will tell of the end itself
        self.events = Events()
        self._reader = StatusReader()
        self._heartbeat = 0.0
        self._silent_for = 0.0
        self._looked_at = time.monotonic()

    def may_alert(self, now: float) -> bool:
        """Whether the cell's quiet start is over. Of ranks that guard themselves, only the first alerts."""
        return now - self.watch.began >= self.watch.quiet_for and not self.report.rank

    def look(self, now: float) -> Message | None:
        """Read the record of the living kernel, and return a message if one is due."""
        is_early = now - self.watch.began < self.watch.quiet_for - _HEAD_START_S
        if self.is_closing or is_early or not self.watch.record:
            return None
        folder = Path(self.watch.record)
        try:
            record = Record(folder)
            self._time_the_silence(record.heartbeat)
        except (OSError, ValueError):  # it was deleted, and the kernel will make it again
            return None
        status = self._reader.look(folder)
        if not (status and status.report and status.report.state in ("running", "frozen")):
            return None
        report = self.report = _with_last_progress(status.report, record)
        if status.age >= freeze_probe.SILENT_S and self._silent_for < freeze_probe.SILENT_S:
            return None  # after a sleep, it takes a few looks to tell whether the kernel is frozen
        event = self.events.see(
            report,
            now,
            may_tell=self.may_alert(now) and not report.rank_0_alerts,
            silent_for=self._silent_for,
            since_interrupt=now - record.counters[layout.INTERRUPTED_AT] / 1000,
        )
        if event is None:
            return None
        if event == "warning":
            findings = tuple(finding for finding in report.alarms if finding.code == self.events.code)
            report = replace(report, findings=findings)
        return compose(event, self.watch.subject, report)

    def _time_the_silence(self, heartbeat: float) -> None:
        now = time.monotonic()
        gap = now - self._looked_at
        self._looked_at = now
        if heartbeat != self._heartbeat or gap > _LONGEST_STEP_S:
            self._silent_for = 0.0
        else:
            self._silent_for += gap
        self._heartbeat = heartbeat

    def death(self, kernel: int, died_at: float) -> Message | None:
        """Return the message about a kernel that has died in this cell, unless the user has ended it."""
        if not self.may_alert(died_at):
            return None
        report: Report | None = replace(
            without_record(kernel, None, None), elapsed=died_at - self.watch.began
        )
        if self.watch.record:
            with optional("Reading the record of a dead kernel"):
                report = self._post_mortem(Path(self.watch.record))
        if report is None:
            return None
        return compose("died", self.watch.subject, report)

    def _post_mortem(self, folder: Path) -> Report | None:
        deadline = time.monotonic() + _EXIT_CODE_S
        while not _has_exit_code(folder) and time.monotonic() < deadline:
            time.sleep(0.1)
        time.sleep(_LAST_WORDS_S)
        record = Record(folder)
        report = post_mortem(record, unasked=not self.watch.has_front_end)
        if report is None:
            return None
        # A frozen kernel cannot hear the request for a restart, so that is all that its record shows of one.
        was_frozen = any(finding.code == "kernel-frozen" for finding in report.findings)
        if was_frozen and self.watch.has_front_end:
            return None
        return _with_last_progress(report, record)


def _has_exit_code(folder: Path) -> bool:
    with contextlib.suppress(OSError, ValueError):
        end = Record(folder).end
        return end is not None and end.exit_code is not None
    return False


def _with_last_progress(report: Report, record: Record) -> Report:
    """Return the report of a frozen or dead kernel, with the last progress if no loader has counted it."""
    if report.progress is None and not report.loaders:
        return replace(report, progress=record.state.report.progress)
    return report
