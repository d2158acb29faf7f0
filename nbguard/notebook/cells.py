"""This kernel's cells as the user wrote them, by the file names that they have in a stack."""

from __future__ import annotations

import itertools
import linecache
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from nbguard.notebook import compat
from nbguard.probes import cell_text
from nbguard.record.flight import Cell

_DEFINES = re.compile(r"\b(def|lambda|for|run_cell_magic)\b")
_TIMED = re.compile(r"run_cell_magic\(|run_line_magic\('(time|timeit|prun)'")


class Cells:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._files = compat.CellFiles(shell)
        self._source = ""  # of the latest cell that has begun
        self._looked_at = 0  # how many of IPython's cells have been looked at
        self._with_code: list[str] = []  # the files of cells whose code may run later
        self._found: dict[tuple[str, int], Cell] = {}  # by file and number, since a cell can run again
        self._is_timed: dict[str, bool] = {}  # by file
        self._finished: set[int] = set()  # the numbers of timed cells that have run to their end
        self._changed: set[str] = set()  # the files of those that the record does not yet know as finished

    def note_start(self, source: str) -> None:
        self._source = source

    def note_success(self, source: str) -> None:
        if cell_text.TIMED.search(source) and self._history[-1] == source.rstrip("\n"):
            number = len(self._history) - 1
            self._finished.add(number)
            self._changed.add(self._files.file_of(source, number))

    @property
    def running(self) -> Cell | None:
        return self.find(self._files.file_of(self._source, self._shell.execution_count))

    def find(self, file: str) -> Cell | None:
        number = self._files.numbers.get(file)
        if number is None:
            return None
        if (file, number) not in self._found:
            cell = self._from_history(file, number)
            self._found[file, number] = cell or _cell(file, number, cell_text.as_written(_text(file)))
        cell = self._found[file, number]
        return replace(cell, finished=True) if cell.number in self._finished else cell

    def timed(self) -> Iterator[Cell]:
        for file in list(self._files.numbers):
            if file not in self._is_timed and (text := _text(file)):
                self._is_timed[file] = bool(_TIMED.search(text))
            if self._is_timed.get(file) and (cell := self.find(file)):
                yield cell

    @property
    def _history(self) -> list[str]:
        history = self._shell.history_manager
        return history.input_hist_raw if history else [""]

    def _from_history(self, file: str, number: int) -> Cell | None:
        for stored in (number, number - 1):  # IPython 9 gives the body of a %%capture the next number
            source = self._history[stored] if 0 < stored < len(self._history) else ""
            for skipped, code in {0: source, **cell_text.captured_bodies(source)}.items():
                if file in self._files.files_of(code, number):
                    return _cell(file, stored, source, skipped)
        return None

    def _starting(self, source: str) -> list[Cell]:
        """Return the cell that has begun or is about to, once for each of its files."""
        latest = self._history[-1]
        bodies = cell_text.captured_bodies(latest)
        skipped = next((line for line, body in bodies.items() if body.rstrip() == source.rstrip()), 0)
        file, number = self._files.running(source)
        if skipped:
            return [_cell(file, len(self._history) - 1, latest, skipped)]
        cells = [_cell(file, number, source)]
        for line, body in cell_text.captured_bodies(source).items():
            cells.append(_cell(self._files.file_of(body, number), number, source, line))
        return cells

    def unsaved(self, source: str, saved: Callable[[str], bool]) -> Iterator[Cell]:
        """Yield the cell that is about to run, then unsaved ones that a stack could name, newest first."""
        starting = self._starting(source)
        yield from starting
        current = {cell.file for cell in starting}
        files = self._files.numbers
        new_count = max(0, len(files) - self._looked_at)
        new = list(itertools.islice(reversed(files), new_count))
        self._looked_at = len(files)
        self._with_code += [file for file in reversed(new) if _DEFINES.search(_text(file))]
        due = [*self._changed, *(file for file in reversed(self._with_code) if not saved(file))]
        self._changed = set()
        for file in due:
            if file not in current and (cell := self.find(file)):
                yield cell


def _cell(file: str, number: int, source: str, skipped: int = 0) -> Cell:
    return Cell(file, f"Cell In[{number}]", source, skipped, number)


def _text(file: str) -> str:
    return "".join(linecache.getlines(file))
