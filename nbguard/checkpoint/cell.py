"""The cell or `with` block that keeps checkpoints, and its options.

Knowing the cell only narrows the search for a saved run. What the training reads decides the match.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nbguard.checkpoint.position.sites import hash_of
from nbguard.checkpoint.storage.runs import Run

# how often this process has finished each cell, by hash
_finished: collections.Counter[str] = collections.Counter()


@dataclass(frozen=True)
class Cell:
    namespace: dict[str, Any]
    resume: bool
    resume_from: str
    every: float | None  # seconds between checkpoints, if the user has chosen that
    workers: int | None
    notebook: str  # the notebook's name
    id: str  # the cell's id, if the front end sends one
    source: str
    block: str  # where its `with` statement is, if it is one
    execution: object  # the same for all the blocks of one run of a cell or a script
    earlier_cells: Callable[[], list[str]]  # returns the sources of the cells that ran before
    keeps_only_finite: bool = False  # no copy is written of weights that have become infinite

    @functools.cached_property
    def hash(self) -> str:
        return hash_of(f"{self.block}\n{self.source.strip()}")

    @property
    def entry(self) -> int:
        """How many times this process has already run the cell to its end."""
        return _finished[self.hash]

    def note_finished(self) -> None:
        _finished[self.hash] += 1

    def is_the_cell_of(self, run: Run) -> bool:
        has_its_id = bool(self.id) and self.id == run.index.cell_id
        return self.block == run.index.block and (has_its_id or self.hash == run.index.cell_hash)

    def may_be_an_edit_of(self, run: Run, has_its_first_line: bool) -> bool:
        """Return whether a saved run with other code may come from this cell before an edit.

        If the cell ids cannot tell, `has_its_first_line` does: whether the two loops begin with the same
        line.
        """
        if self.block != run.index.block:
            return False
        if self.id and run.index.cell_id:
            return self.id == run.index.cell_id
        return has_its_first_line

    def flags_to_resume_from(self, run: str) -> str:
        if self.block:
            return f'resume_from="{run}"'
        return f"--resume-from {run}"
