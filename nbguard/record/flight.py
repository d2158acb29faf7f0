"""One kernel's folder of the flight record: create it, write it, read it and prune old ones."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import shutil
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
from jupyter_core.paths import jupyter_runtime_dir

from nbguard.model import codec
from nbguard.model.evidence import Evidence
from nbguard.model.report import Report
from nbguard.record.ring import RingFile
from nbguard.record.slot import Slot

FORMAT = 1
STDERR_CAPACITY = 1024 * 1024
KEEP_S = 7 * 24 * 3600
_STATE, _STDERR = "state.json", "stderr.ring"


@dataclass(frozen=True)
class Owner:
    pid: int
    started: float  # with the pid, this identifies a process even when pids are reused
    notebook: str = ""

    @property
    def alive(self) -> bool:
        try:
            return abs(psutil.Process(self.pid).create_time() - self.started) < 1
        except psutil.Error:
            return False


@dataclass(frozen=True)
class Snapshot:
    owner: Owner
    heartbeat: float  # Unix time
    report: Report
    evidence: Evidence


def default_root() -> Path:
    return Path(jupyter_runtime_dir(), "nbguard")


class FlightRecord:
    """The writing side. Its methods raise OSError when the disk refuses."""

    def __init__(self, root: Path) -> None:
        self._owner = Owner(os.getpid(), psutil.Process().create_time(), os.getenv("JPY_SESSION_NAME", ""))
        self._slots = itertools.count()
        # mkdir's mode skips parents, and Jupyter keeps its secrets in this one.
        root.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        root.mkdir(mode=0o700, exist_ok=True)
        self.folder = Path(tempfile.mkdtemp(prefix=f"{os.getpid()}-", dir=root)).absolute()

    def new_slot(self) -> Slot:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return Slot.create(str(self.folder / f"worker-{next(self._slots)}.slot"))

    def new_stderr(self) -> RingFile:
        RingFile.allocate(str(self.folder / _STDERR), STDERR_CAPACITY)
        return RingFile(str(self.folder / _STDERR))

    def write(self, report: Report, evidence: Evidence) -> None:
        state = {"format": FORMAT, **codec.encode(Snapshot(self._owner, time.time(), report, evidence))}
        draft = self.folder / (_STATE + ".new")
        draft.write_text(json.dumps(state), encoding="utf-8")
        draft.replace(self.folder / _STATE)  # atomic, so SIGKILL leaves the old state or the new

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def read_snapshot(folder: Path) -> Snapshot:
    try:
        state = json.loads((folder / _STATE).read_bytes())
    except ValueError as error:
        raise codec.FormatError(f"The flight record in {folder} is damaged: {error}") from None
    codec.check_version(state, "format", FORMAT, "flight record")
    return codec.decode(Snapshot, state)


def read_stderr(folder: Path) -> str:
    """The tail of what the kernel and its workers wrote to descriptor 2."""
    with contextlib.closing(RingFile(str(folder / _STDERR))) as ring:
        return ring.read(0)[0].decode("utf-8", "replace")


def prune(root: Path, now: float) -> None:
    """Remove the records of kernels that are gone and were last heard of over a week ago."""
    for folder in root.glob("[0-9]*-*"):
        with contextlib.suppress(OSError, codec.FormatError):
            if now - folder.stat().st_mtime < KEEP_S:
                continue
            if not (folder / _STATE).exists() or not read_snapshot(folder).owner.alive:
                shutil.rmtree(folder)
