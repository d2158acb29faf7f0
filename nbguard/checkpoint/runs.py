"""The folders: one for each notebook, and in that one for each run. Which run is this cell's."""

from __future__ import annotations

import contextlib
import difflib
import json
import re
import secrets
import shutil
import time
from dataclasses import asdict, dataclass
from pathlib import Path, PureWindowsPath

from nbguard.checkpoint import files
from nbguard.checkpoint.files import CheckpointError, Copy
from nbguard.record.files import read_json, write_whole

DEFAULT_FOLDER, _ABOUT = "nbguard-checkpoints", "run.json"
_KEPT, _ALIKE = 2, 0.75


@dataclass
class About:
    """A run's cell, and how far its last copy has got. It is only an index: the copy itself has the truth."""

    cell_id: str
    source: str
    steps: int = 0
    finished: bool = False
    at: float = 0


def _words(source: str) -> list[str]:
    return re.findall(r"\w+|\S", re.sub(r"#.*", "", source))


def _but_for_its_length(source: str) -> list[str]:
    lines = source.splitlines()
    return _words(
        "\n".join(
            re.sub(r"\d+", "", line) if re.search(r"(?i)epoch|range\(|steps", line) else line
            for line in lines
        )
    )


def _is_of(about: About, cell_id: str, source: str) -> bool:
    """Old notebooks get new ids each time that they are opened, and some front ends send none."""
    if (cell_id and cell_id == about.cell_id) or _words(about.source) == _words(source):
        return True
    if cell_id and about.cell_id:
        return False
    if about.finished:  # a cell that is much like one that has finished is most likely the next experiment
        return _but_for_its_length(about.source) == _but_for_its_length(source)
    return (
        difflib.SequenceMatcher(None, _words(about.source), _words(source), autojunk=False).ratio() >= _ALIKE
    )


class Run:
    def __init__(self, folder: Path, about: About) -> None:
        self.folder, self.about = folder, about

    @property
    def copies(self) -> list[Path]:
        """The newest first."""
        return sorted(self.folder.glob("[0-9]" * 6 + files.SUFFIX), reverse=True)

    def load(self) -> tuple[Copy, list[str]]:
        """The newest copy that is sound, and what was wrong with any newer one."""
        troubles: list[str] = []
        for path in self.copies:
            try:
                return files.read(path), troubles
            except CheckpointError as error:
                troubles.append(str(error))
        raise CheckpointError(f"{' '.join(troubles)} To start afresh, use --checkpoint in place of --resume.")

    def add(self, copy: Copy) -> None:
        if not self.folder.exists():
            self.folder.mkdir(parents=True)
            (self.folder.parent / ".gitignore").write_text("*\n")
            write_whole(self.folder / _ABOUT, json.dumps(asdict(self.about)))
        earlier = self.copies
        files.write(self.folder / f"{int(earlier[0].stem) + 1 if earlier else 1:06}{files.SUFFIX}", copy)
        self.about.steps, self.about.finished, self.about.at = (
            copy.facts["steps"],
            copy.facts["finished"],
            time.time(),
        )
        write_whole(self.folder / _ABOUT, json.dumps(asdict(self.about)))
        for path in (*earlier[_KEPT - 1 :], *self.folder.glob("*.partial")):
            with contextlib.suppress(OSError):
                path.unlink()


class Shelf:
    """The runs of one cell."""

    def __init__(self, root: Path, notebook: str, cell_id: str, source: str) -> None:
        self.folder = root / (
            re.sub(r"[^\w.-]+", "_", PureWindowsPath(notebook).stem).strip(".")[:80] or "unnamed"
        )
        self._cell_id, self._source = cell_id, source

    def _runs(self) -> list[Run]:
        """Oldest first."""
        runs = []
        for path in self.folder.glob(f"*/{_ABOUT}"):
            with contextlib.suppress(OSError, ValueError, TypeError):
                run = Run(path.parent, About(**read_json(path) or {}))
                runs += [run] if run.copies and _is_of(run.about, self._cell_id, self._source) else []
        same_cell = [run for run in runs if self._cell_id and run.about.cell_id == self._cell_id]
        same_words = [run for run in runs if _words(run.about.source) == _words(self._source)]
        return sorted(same_cell or same_words or runs, key=lambda run: run.about.at)

    def to_resume(self) -> Run | None:
        """The furthest since one last finished, since after a crash people first run the cell afresh."""
        runs = self._runs()
        last_finished = max((at for at, run in enumerate(runs) if run.about.finished), default=-1)
        open_ones = runs[last_finished + 1 :]
        return (
            max(reversed(open_ones), key=lambda run: run.about.steps)
            if open_ones
            else runs[-1]
            if runs
            else None
        )

    def take_over(self, run: Run) -> Run:
        run.about.cell_id, run.about.source = self._cell_id, self._source
        return run

    def new_run(self) -> Run:
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        return Run(self.folder / name, About(self._cell_id, self._source))

    def drop_superseded(self, finished: Run) -> None:
        """Earlier finished runs of the very same cell. An unfinished one is never deleted."""
        for run in self._runs():
            same = (run.about.cell_id, run.about.source) == (self._cell_id, self._source)
            if same and run.about.finished and run.folder != finished.folder:
                shutil.rmtree(run.folder, ignore_errors=True)
