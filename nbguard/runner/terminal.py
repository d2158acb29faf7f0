"""Show the progress: one line that is redrawn on a terminal, and a line now and then in a log file."""

from __future__ import annotations

import contextlib
import shutil
import time
from collections.abc import Callable
from typing import TextIO

from nbguard.model.report import Report
from nbguard.views import status, text

_FIRST_LINE_S = 5.0  # in a log. The pause then doubles, so that a night makes few lines
_LONGEST_PAUSE_S = 300.0


class Terminal:
    def __init__(self, stream: TextIO | None, clock: Callable[[], float] = time.monotonic) -> None:
        self._stream = stream
        self._clock = clock
        self._redraws = stream is not None and stream.isatty()
        self._open_line = ""
        self._cell = ""
        self._pause = _FIRST_LINE_S
        self._due_at = 0.0
        self._told: set[object] = set()  # the running cell's alarms and notes

    def say(self, words: str) -> None:
        """Print lines that stay."""
        self._draw("")
        stamp = time.strftime("%H:%M:%S" if self._redraws else "%Y-%m-%d %H:%M:%S")
        self._write(f"[{stamp}] {text.printable(words)}\n")

    def begin_cell(self, name: str, source: str) -> None:
        self._cell = name.capitalize()
        self._told = set()
        self._pause = _FIRST_LINE_S
        self._due_at = self._clock() + self._pause
        first_line, _, _ = source.strip().partition("\n")
        # Only a magic's name is shown, since a line of code may hold a token.
        self.say(f"{self._cell}: {first_line.split()[0]}" if first_line.startswith("%") else self._cell)

    def show(self, report: Report) -> None:
        """Show the running cell's latest report."""
        for finding in report.alarms:
            self._say_once(finding.code, f"{finding.severity.upper()} [{finding.code}] {finding.title}")
        for note in report.checkpoint.notes if report.checkpoint else ():
            self._say_once(note, note)
        parts = [f"{self._cell}: {status.verdict(report)}", *status.figures(report)]
        line = text.printable(" · ".join([*parts, *report.where.splitlines()[:1]]))
        if report.state != "running":
            if report.trains:
                self._say_once(report.state, line)
        elif self._redraws:
            self._draw(line[: shutil.get_terminal_size().columns - 1])
        elif self._clock() >= self._due_at:
            self._pause = min(2 * self._pause, _LONGEST_PAUSE_S)
            self._due_at = self._clock() + self._pause
            self.say(line)

    def _say_once(self, key: object, words: str) -> None:
        if key not in self._told:
            self._told.add(key)
            self.say(words)

    def _draw(self, line: str) -> None:
        """Replace the open line. It uses no escape code, which an old Windows console would print."""
        if line != self._open_line:
            self._write(f"\r{' ' * len(self._open_line)}\r{line}")
            self._open_line = line

    def _write(self, words: str) -> None:
        if self._stream:
            with contextlib.suppress(OSError, ValueError):  # the run goes on if its terminal has gone
                self._stream.write(words)
                self._stream.flush()
