"""Reports on stderr, for scripts and terminal IPython."""

from __future__ import annotations

import sys
import textwrap
from typing import TextIO

from nbguard.model.report import Report
from nbguard.views import text


class Console:
    """Prints each alarm once, as it appears, and the status line at the end.

    Without `every_rank`, a rank other than 0 prints only its alarms and notices. With no `stream`, the
    text goes to whatever `sys.stderr` is at the time.
    """

    def __init__(self, always: bool = True, every_rank: bool = True, stream: TextIO | None = None) -> None:
        self.always = always
        self._every_rank = every_rank
        self._stream = stream
        self.shown = False
        self._printed: set[object] = set()

    def show(self, report: Report) -> None:
        final = report.state != "running" and (self._every_rank or not report.rank)
        # A long wait in a collective is only a note, but it may be all that this rank ever has to say.
        due = [f for f in report.findings if f.alarm or final or f.code == "rank-stuck"]
        blocks = {(f.code, f.severity): text.finding_text(f) for f in due}
        fresh = [block for key, block in blocks.items() if key not in self._printed]
        fresh += [notice for notice in report.notices if notice not in self._printed]
        self._printed.update(blocks, report.notices)
        if final and (self.always or report.trains or report.findings):
            fresh.append(text.status_line(report, "run"))
            if report.checkpoint:
                fresh += map(text.printable, report.checkpoint.notes)
        stream = self._stream or sys.stderr
        if fresh and stream is not None:
            self.shown = True
            # Ranks share a terminal, so their lines get torch's own label, and go in one write.
            label = "" if report.rank is None else f"[rank{report.rank}]: "
            stream.write(textwrap.indent("\n".join(fresh), label) + "\n")
            stream.flush()

    def print_hidden(self, text: str) -> None:
        """Do nothing, since a terminal has already shown this text."""
