"""Write one kernel's flight record: the folder from which its state can be read, even after it has died.

`layout.py` names the files. A *run* is one guard, and a *plain* cell is one with no guard.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nbguard.model import codec
from nbguard.model.evidence import Evidence
from nbguard.model.kernel import Point
from nbguard.model.report import Report
from nbguard.record import layout
from nbguard.record.files import read_json, write_whole
from nbguard.record.notes import Notes
from nbguard.record.owner import Owner
from nbguard.record.ring import RingFile
from nbguard.record.slot import Slot

_SETS_AN_ADDRESS = re.compile(r"(?:nbguard\s+notify|NBGUARD_NOTIFY|--notify|\bnotify\s*=).*")
_ADDRESS = re.compile(r"(?:(?<=://)|(?<=ntfy\.sh/))[^\s'\"]+")


@dataclass(frozen=True)
class Cell:
    """A cell's source. It is in no file, so a crash report needs it from the record."""

    file: str
    label: str
    source: str  # as the user wrote it
    skipped: int = 0  # lines above the file's code. Under %%capture, the body has a file of its own
    number: int = 0  # its execution count
    finished: bool = False  # it is known to have run to its end


def _without_addresses(source: str) -> str:
    """Return a cell's source without the addresses for alerts that the user has typed into it."""
    if "notify" not in source.lower():  # much quicker than the search, and every cell comes here
        return source
    return _SETS_AN_ADDRESS.sub(lambda line: _ADDRESS.sub("[removed]", line[0]), source)


def make_root(root: Path) -> None:
    # mkdir's mode skips parents, and Jupyter keeps its secrets in this one.
    root.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    root.mkdir(mode=0o700, exist_ok=True)


def note_exit(record: str, pid: int, exit_code: int) -> None:
    """Write the exit code of a rank into the record of the kernel that started it."""
    write_whole(Path(record, layout.RANKS, layout.EXIT.format(pid=pid)), json.dumps({"exit_code": exit_code}))


def note_collected(root: Path, kernel_id: str, born: float, exit_code: int) -> None:
    """Write a kernel's exit code into the records that it has made since `born`.

    They are found by kernel id, since the pid that the server knows may be only a launcher's.
    """
    for path in root.glob(f"[0-9]*-*/{layout.OWNER}"):
        with contextlib.suppress(OSError, ValueError):
            if path.stat().st_mtime >= born and (read_json(path) or {}).get("kernel_id") == kernel_id:
                write_whole(path.with_name(layout.COLLECTED), json.dumps({"exit_code": exit_code}))


def discard(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Windows cannot delete a mapped file, so first unmark the folder
        (folder / layout.OWNER).unlink()
    shutil.rmtree(folder, ignore_errors=True)


class FlightRecord:
    """The writer of a record. Its methods raise OSError if the disk cannot be written."""

    def __init__(self, root: Path, owner: Owner, small: bool = False) -> None:
        """Create the record under `root`. `small` is for a rank, which has no cells to keep."""
        make_root(root)
        self.folder = Path(tempfile.mkdtemp(prefix=f"{owner.pid}-", dir=root)).absolute()
        self.ranks = self.folder / layout.RANKS
        self.mailbox = self.folder / layout.MAILBOX
        self._owner = json.dumps({"format": layout.FORMAT, **codec.encode(owner)})
        self._slots = itertools.count()
        self._saved: dict[str, int] = {}  # where each cell's source is in the journal, by the cell's file
        try:
            self.mailbox.mkdir(mode=0o700)
            self.journal = Notes(self._allocate(layout.JOURNAL, 4096 if small else layout.RING_CAPACITY))
            self.gpu = Notes(
                self._allocate(layout.GPU, 4096 if small else layout.GPU_CAPACITY), writable=False
            )
            self.trail = Notes(self._allocate(layout.TRAIL, layout.TRAIL_CAPACITY))
            self.faults = self._open_faults()
            write_whole(self.folder / layout.OWNER, self._owner)
        except OSError:
            shutil.rmtree(self.folder, ignore_errors=True)
            raise

    @property
    def exists(self) -> bool:
        return os.access(f"{self.folder}/{layout.OWNER}", os.F_OK) and os.access(self.journal.path, os.F_OK)

    def _open_faults(self) -> int:
        return os.open(self.folder / layout.FAULTS, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)

    def restore(self) -> None:
        """Create again, in the same place, what has been deleted. The rings are still in memory."""
        make_root(self.folder.parent)
        for folder in (self.folder, self.mailbox):
            folder.mkdir(mode=0o700, exist_ok=True)
        for ring in (self.journal, self.gpu, self.trail):
            ring.restore()
        faults = self._open_faults()
        os.dup2(faults, self.faults, inheritable=False)  # noqa: TID251  (our own descriptor)
        os.close(faults)
        write_whole(self.folder / layout.OWNER, self._owner)

    def _allocate(self, name: str, capacity: int = layout.RING_CAPACITY) -> str:
        RingFile.allocate(str(self.folder / name), capacity)
        return str(self.folder / name)

    def new_stderr(self) -> RingFile:
        return RingFile(self._allocate(layout.STDERR))

    def new_slot(self) -> Slot | None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if sum(name.endswith(".slot") for name in os.listdir(self.folder)) >= layout.MOST_SLOTS:
            return None
        return Slot.create(str(self.folder / f"worker-{next(self._slots)}.slot"))

    def has_cell(self, file: str) -> bool:
        """Return whether the journal has this cell's source, and will not overwrite it soon."""
        return file in self._saved and self.journal.written - self._saved[file] < layout.RING_CAPACITY // 2

    def _begin(self, cells: Iterable[Cell], began: float) -> str:
        """Save the cells' source, and reset the counters. Nothing here needs free space on the disk.

        The first of `cells` is the running one. Return its file.
        """
        journal = self.journal
        start = self.journal.written
        first = ""
        for cell in cells:
            if not first:
                first = cell.file
            if journal.written - start > layout.RING_CAPACITY // 4:
                break
            self._saved[cell.file] = journal.written
            source = _without_addresses(cell.source[: layout.LONGEST_CELL])
            journal.note("cell", **vars(replace(cell, source=source)))
        os.ftruncate(self.faults, 0)
        for index in (layout.EPOCH, layout.BATCH, layout.TOTAL, layout.INTERRUPTED_AT):
            journal.words[index] = 0
        journal.words[layout.HEARTBEAT] = int(began * 1000)
        return first

    def begin_run(self, cells: Iterable[Cell], cell_id: str, began: float, options: dict[str, Any]) -> int:
        """Note that a guard starts, and return its number."""
        file = self._begin(cells, began)
        run = self.journal.words[layout.RUN] + 1
        self.journal.note("run", run=run, cell_id=cell_id, file=file, began=began, options=options)
        self.journal.words[layout.RUN] = run
        self.journal.words[layout.RUNNING] = 1
        return run

    def begin_plain(self, cells: Iterable[Cell], cell_id: str, began: float) -> None:
        """Note that a cell with no guard starts. The last guard's report stays as it is."""
        file = self._begin(cells, began)
        self.journal.note("plain", cell_id=cell_id, file=file, began=began)
        self.journal.words[layout.RECORDING] = int(began * 1000)

    def note_outcome(self, report: Report) -> None:
        """Add a guard's last report to the journal, since the next guard will replace the state file."""
        if len(codec.dumps(report)) <= layout.RING_CAPACITY // 8:
            self.journal.note("outcome", run=self.journal.words[layout.RUN], report=report.to_json())

    def write_plain(self, evidence: Evidence) -> None:
        evidence = replace(evidence, cell=_without_addresses(evidence.cell))
        text = codec.dumps({"began": self.journal.words[layout.RECORDING], "evidence": evidence})
        if len(text) <= layout.MOST_STATE:
            write_whole(self.folder / layout.PLAIN, text)

    def write(self, cell_id: str, report: Report, evidence: Evidence, timeline: tuple[Point, ...]) -> None:
        evidence = replace(evidence, cell=_without_addresses(evidence.cell))
        state = {
            "run": self.journal.words[layout.RUN],
            "cell_id": cell_id,
            "report": report.to_json(),
            "timeline": timeline,
        }
        text = codec.dumps(state | {"evidence": evidence})
        if len(text) > layout.MOST_STATE:
            smaller = replace(evidence, cell="", loaders=(), stderr=replace(evidence.stderr, printed=()))
            text = codec.dumps(state | {"evidence": smaller})
        if len(text) <= layout.MOST_STATE:
            write_whole(self.folder / layout.STATE, text)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            os.close(self.faults)

    def remove(self) -> None:
        self.close()
        discard(self.folder)
