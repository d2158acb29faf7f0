"""The output notebook: the latest attempt's outputs, below a note on each retry."""

from __future__ import annotations

import collections
import copy
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nbformat import NotebookNode, v4

from nbguard.model.report import MIME, Report
from nbguard.runner import files
from nbguard.runner.outputs import is_a_card
from nbguard.views.bundle import bundle
from nbguard.views.text import printable

_MOST_NOTES = 200
_MOST_CARDS = 20  # the latest notes keep theirs
_EVERY_S = 2.0
_MOST_COST = 0.02  # the share of the time that writing may take


@dataclass
class _Note:
    cell: int
    text: Any
    card: Any


class Document:
    def __init__(self, source: files.Source, path: Path) -> None:
        self.path = path
        self.notebook = copy.deepcopy(source.notebook)
        self.is_changed = False  # since it was written
        self._blank = source.notebook
        self._notes: collections.deque[_Note] = collections.deque(maxlen=_MOST_NOTES)
        self._due_at = 0.0
        self.code_cells = [index for index, cell in enumerate(self._blank.cells) if cell.cell_type == "code"]

    def name_of(self, cell: int) -> str:
        """Return words such as "cell 3 of 7". Only code cells count, as they do in Jupyter's prompts."""
        return f"cell {self.code_cells.index(cell) + 1} of {len(self.code_cells)}"

    def begin_again(self, cell: int, why: str, report: Report | None) -> None:
        """Clear all outputs for a retry, and keep its reason at the top of that cell."""
        self._notes.append(_Note(self._home(cell), _text(why), report and _card(report)))
        if len(self._notes) > _MOST_CARDS:
            self._notes[-_MOST_CARDS - 1].card = None
        self.notebook = copy.deepcopy(self._blank)
        self.is_changed = True

    def conclude(self, cell: int, words: str, report: Report | None) -> None:
        """Say in that cell why the run has ended there. `report` replaces a card that was left running."""
        if not self.code_cells:
            return
        outputs = self.notebook.cells[self._home(cell)].outputs
        cards = list(filter(is_a_card, outputs))
        if report and not (cards and Report.from_json(cards[-1].data[MIME]) == report):
            outputs[:] = [each for each in outputs if not _is_left_running(each)]
            outputs.append(_card(report))
        outputs.append(_text(words))

    def _home(self, cell: int) -> int:
        """Return the cell for a note. A kernel may die before the first."""
        return cell if cell >= 0 else next(iter(self.code_cells), -1)

    @property
    def is_due(self) -> bool:
        return self.is_changed and time.monotonic() >= self._due_at

    def write(self) -> None:
        began = time.monotonic()
        whole = NotebookNode(self.notebook)
        whole.cells = [self._with_notes(index, cell) for index, cell in enumerate(self.notebook.cells)]
        try:
            files.write(self.path, whole)
            self.is_changed = False
        finally:
            self._due_at = began + max(_EVERY_S, (time.monotonic() - began) / _MOST_COST)

    def _with_notes(self, index: int, cell: Any) -> Any:
        notes = [
            each for note in self._notes if note.cell == index for each in (note.text, note.card) if each
        ]
        if not notes:
            return cell
        return NotebookNode(cell, outputs=[*notes, *cell.outputs])


def _is_left_running(output: Any) -> bool:
    return is_a_card(output) and output.data[MIME].get("state") == "running"


def _card(report: Report) -> Any:
    return v4.new_output("display_data", bundle(report))


def _text(words: str) -> Any:
    line = f"nbguard run, {time.strftime('%Y-%m-%d %H:%M:%S')}: {printable(words)}\n"
    return v4.new_output("stream", name="stderr", text=line)
