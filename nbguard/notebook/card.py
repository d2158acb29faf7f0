"""The card: one output, updated in place from the watchdog's thread."""

from __future__ import annotations

import contextlib
import functools
import os
import time
import uuid
from typing import Any

from nbguard.companion.kernel_stderr import KernelStderr
from nbguard.model.report import Report
from nbguard.notebook import compat
from nbguard.views.bundle import bundle
from nbguard.views.text import printable

_HEALTHY_EVERY_S = 0.9
_ALARMED_EVERY_S = 5.0  # each update undoes a selection, and can swallow a click on Stop


class Card:
    """Sends its own messages. IPython's `display` would take the output streams' locks from our
    thread, keep every update in the history, and follow whichever request came last."""

    def __init__(self, shell: Any, always: bool, stderr: KernelStderr) -> None:
        self.always = always  # else only for a cell with a loader, a finding or a long silence
        self.shown = False
        self.parent = shell.parent_header
        self._kernel = shell.kernel
        self._sent_at = 0.0
        self._gist: object = None
        self._cleared = False
        self._log = None if compat.takes_input(shell) else stderr.terminal
        self._logged: set[tuple[str, str]] = set()

    @functools.cached_property
    def _id(self) -> str:
        return uuid.uuid4().hex

    @property
    def wants_report(self) -> bool:
        return self.always

    def on_clear_output(self) -> None:
        self._cleared = self.shown

    def show(self, report: Report) -> None:
        if not (self.shown or self.always or report.trains or report.findings or report.where):
            return
        self._tell_the_log(report)
        gist = report.gist
        every = _ALARMED_EVERY_S if report.alarms else _HEALTHY_EVERY_S
        if gist == self._gist and time.monotonic() - self._sent_at < every:
            return
        # After the cell's own clear_output, a new output could wipe its plot, so only an alarm returns.
        again = self._cleared and bool(report.alarms) and gist != self._gist
        kind = "update_display_data" if self.shown and not again else "display_data"
        self._send(kind, {"data": bundle(report), "metadata": {}, "transient": {"display_id": self._id}})
        self.shown, self._cleared = True, self._cleared and not again
        self._gist, self._sent_at = gist, time.monotonic()

    def _tell_the_log(self, report: Report) -> None:
        """With no user, nobody sees the card. papermill logs streams, and nbclient the kernel's stderr."""
        for finding in report.alarms:
            if self._log is not None and (finding.code, finding.severity) not in self._logged:
                self._logged.add((finding.code, finding.severity))
                line = printable(f"nbguard {finding.severity.upper()} [{finding.code}] {finding.title}\n")
                self.print_hidden(line)
                with contextlib.suppress(OSError):
                    os.write(self._log, line.encode())

    def print_hidden(self, text: str) -> None:
        self._send("stream", {"name": "stderr", "text": text})

    def _send(self, kind: str, content: dict[str, Any]) -> None:
        self._kernel.session.send(
            self._kernel.iopub_socket, kind, content, parent=self.parent, ident=kind.encode()
        )
