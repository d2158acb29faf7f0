"""The cell or `with` block that keeps checkpoints. It only narrows the search for a run."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nbguard.checkpoint.position.sites import hash_of
from nbguard.checkpoint.storage.runs import Run

_finished: collections.Counter[str] = collections.Counter()


@dataclass(frozen=True)
class Cell:
    namespace: dict[str, Any]
    resume: bool
    resume_from: str
    every: float | None
    workers: int | None
    notebook: str
    id: str
    source: str
    block: str  # where its `with` statement is, if it is one
    execution: object  # the same for all the blocks of one run of a cell or a script
    earlier_cells: Callable[[], list[str]]

    @functools.cached_property
    def hash(self) -> str:
        return hash_of(f"{self.block}\n{self.source.strip()}")

    @property
    def entry(self) -> int:
        """How often this process has run it to its end before."""
        return _finished[self.hash]

    def note_finished(self) -> None:
        _finished[self.hash] += 1

    def is_the_cell_of(self, run: Run) -> bool:
        has_its_id = bool(self.id) and self.id == run.index.cell_id
        return self.block == run.index.block and (has_its_id or self.hash == run.index.cell_hash)

    def may_be_an_edit_of(self, run: Run, has_its_first_line: bool) -> bool:
        """Whether another loop's code can be taken for an edit, and not for another cell's."""
        if self.block != run.index.block:
            return False
        if self.id and run.index.cell_id:
            return self.id == run.index.cell_id
        return has_its_first_line

    def flags_to_resume_from(self, run: str) -> str:
        if self.block:
            return f'resume_from="{run}"'
        return f"--resume-from {run}"
