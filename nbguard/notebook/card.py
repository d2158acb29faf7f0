"""The card: the one output in a cell that shows nbguard's report, and is updated in place.

It appears only where and when it disturbs no other output. A report's *gist* is the part of it whose change
is worth showing at once.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from nbguard.companion.kernel_stderr import KernelStderr
from nbguard.hooks.installer import Installer
from nbguard.log import optional
from nbguard.model.report import Report
from nbguard.notebook import bars, compat
from nbguard.notebook.cadence import Cadence
from nbguard.notebook.iopub import Content, IoPub
from nbguard.notebook.outputs import Outputs
from nbguard.notebook.reminder import Reminder
from nbguard.run.cell_context import Traffic
from nbguard.views.bundle import bundle
from nbguard.views.text import printable

_STILL_LINE_S = 9.0  # an open line that has not grown for this long is no longer a sign of life
_SENT_WITHIN_S = 1.0
_CAPTURED = re.compile(r"\s*(%%.*\n\s*)*%%capture\b")


class Card:
    """Shows one guard's reports in its cell.

    It sends its own messages. IPython's `display` would take the output streams' locks from our thread,
    keep every update in the history, and follow whichever request came last.
    """

    def __init__(self, shell: Any, iopub: IoPub, cell: str, always: bool, stderr: KernelStderr) -> None:
        self.always = always  # if False, it shows only for a loader, a finding or a long silence
        self.shown = False  # True once it has been sent, even if it must still wait for room
        self.trains: Callable[[], bool] = lambda: False  # whether a loader runs, before a report says so
        self.traffic = Traffic()
        self._shell = shell
        self._iopub = iopub
        self._cell = cell
        self._parent = shell.parent_header
        self._request = shell.parent_header.get("header", {}).get("msg_id")
        self._outputs = Outputs(iopub, self._parent)
        self._reminder = Reminder(self._outputs)
        self._began = time.time()
        self._cadence = Cadence()
        self._latest = Report()
        self._seen: object = None  # the gist of the last report that reached the screen
        self._has_a_user = compat.takes_input(shell)
        self._log = None if self._has_a_user else stderr.terminal  # a descriptor, with no user
        self._logged: set[tuple[str, str]] = set()

    def open(self, report: Report) -> None:
        self._latest = report
        self._iopub.later(lambda: self._iopub.listen(self._request, self._on_output, self.traffic))

    def close(self, report: Report, panel_follows: bool) -> None:
        if report.alarms:  # the reminder goes below the cell's last words
            _flush_streams()

        def leave() -> None:
            self._iopub.stop_listening(self._request)
            # A card that went ahead of a progress bar may have had no update since.
            if self._outputs.has_card and self._seen != report.gist:
                self._outputs.update_card(self._content(report))
            self._reminder.end(report, panel_follows)

        self._iopub.later(leave)

    def watch_senders(self, hooks: Installer, note: Callable[[], None]) -> None:
        self._iopub.watch_senders(hooks, note)

    def last_lines(self, wait: bool) -> tuple[str, ...]:
        if wait:
            _flush_streams()
            sent = threading.Event()
            self._iopub.later(sent.set)
            sent.wait(_SENT_WITHIN_S)
        return self._outputs.tail.lines

    def show(self, report: Report) -> None:
        self._latest = report
        if not (self.shown or self.always or report.trains or report.findings or report.where):
            return
        self._tell_the_log(report)
        if not self._cadence.takes(report, time.monotonic()):
            return
        self.shown = True
        if report.state != "running" and not self._outputs.has_card:  # a bar's last newline is still buffered
            _flush_streams()
        self._iopub.later(functools.partial(self._put, report, self._content(report)))

    def _content(self, report: Report) -> Content:
        return {"data": bundle(report), "metadata": {}}

    def _put(self, report: Report, content: Content) -> None:
        """Update the card, or add it if there is room. This runs in the sending thread."""
        outputs = self._outputs
        last = report.state != "running"
        is_news = report.gist != self._seen
        # After clear_output(wait=True), the panel or a reminder would wipe the card, so it is added again.
        needs_a_reminder = is_news and outputs.hides_card and outputs.can_show_again
        would_be_wiped = report.alarms and outputs.clears_next and (last or needs_a_reminder)
        if outputs.has_card and not would_be_wiped:
            outputs.update_card(content)
        elif is_news and self._may_appear(report):
            outputs.add_card(content, last)
            self._reminder.note_new_card()
        else:
            return
        self._seen = report.gist
        if not last:
            self._reminder.follow(report)

    def _may_appear(self, report: Report) -> bool:
        outputs = self._outputs
        if report.alarms or (self.always and self._seen is None):
            return True
        floods = any(finding.code == "output-flood" for finding in report.findings)
        if (floods or report.rerun_of) and report.state != "running":  # the cell may have cleared these
            return not self._is_captured()
        ended_early = report.state not in ("running", "finished")
        if outputs.clears_next or (self._is_captured() and not ended_early):
            return False
        if report.state != "running":
            return not outputs.was_cleared
        if outputs.has_space:
            return True
        if outputs.in_a_bar:
            return False
        if report.where:
            return outputs.open_line_age >= _STILL_LINE_S
        return not outputs.was_cleared and outputs.open_line_age == math.inf

    def _is_captured(self) -> bool:
        return compat.captures_displays(self._shell) or bool(_CAPTURED.match(self._cell))

    def _on_output(self, kind: str, content: bytes) -> None:
        """Note an output of the cell, which is about to be sent."""
        if self._seen is None and self._outputs.draws_a_bar(kind, content):
            self._go_ahead_of_a_bar()
        elif self._reminder.waits and self._outputs.open_line_age == math.inf:
            self._reminder.follow(self._latest)
        self._outputs.note(kind, content)

    def _go_ahead_of_a_bar(self) -> None:
        """Show the card if the cell trains, or else keep a space for it. Below a bar there is no room."""
        report = self._latest
        if not self._may_appear(report):
            return
        if self.trains() or bars.one_counts_batches(self._began):
            self._put(report, self._content(report))
        elif self._has_a_user:
            self._outputs.keep_space()

    def _tell_the_log(self, report: Report) -> None:
        """Print each new alarm as one line, if there is no user to see the card.

        It goes to two places: papermill logs the cell's streams, and nbclient the kernel's stderr.
        """
        if self._log is None:
            return
        for finding in report.alarms:
            if (finding.code, finding.severity) not in self._logged:
                self._logged.add((finding.code, finding.severity))
                line = printable(f"nbguard {finding.severity.upper()} [{finding.code}] {finding.title}\n")
                self.print_hidden(line)
                with contextlib.suppress(OSError):
                    os.write(self._log, line.encode())

    def print_hidden(self, text: str) -> None:
        """Show text as the cell's stderr. It is for text that would otherwise reach only the terminal."""
        self._iopub.publish("stream", {"name": "stderr", "text": text}, self._parent)


def _flush_streams() -> None:
    with optional("Flushing the streams"):
        sys.stdout.flush()
        sys.stderr.flush()
