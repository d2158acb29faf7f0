"""Who holds a lock file, and what that process is doing."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from dataclasses import replace
from typing import Literal

import psutil

from nbguard.model.waits import LockWait
from nbguard.probes import proc
from nbguard.probes.processes import ProcessProbe
from nbguard.probes.sharing import descriptors, lock_holders

_SURVEY_EVERY_S = 2.0
_SHARED_DISKS = (
    "nfs",
    "cifs",
    "smb",
    "lustre",
    "gpfs",
    "beegfs",
    "ceph",
    "afs",
    "9p",
    "fuse",
    "virtiofs",
    "wekafs",
)


def _open_files(process: psutil.Process) -> list[str]:
    if sys.platform == "linux":
        return list(descriptors(process.pid))
    # Asking is slow there, and these locks are Python's.
    return [file.path for file in process.open_files()] if "python" in process.name().lower() else []


def _holders(path: str, by_existence: bool) -> list[int] | None:
    """None where it cannot be known. Whoever makes a lock of the first kind keeps the file open."""
    status = os.stat(path)
    real = os.path.normcase(os.path.realpath(path))
    if not by_existence:  # then it has a holder, which may be out of sight
        return (sorted(lock_holders(status) - {0, -1}) or None) if sys.platform == "linux" else None
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if real in map(os.path.normcase, _open_files(process)):
                found.append(process.pid)
    anothers = sys.platform != "win32" and os.getuid() not in (0, status.st_uid)
    return found or (None if anothers else [])


def _on_a_shared_disk(path: str) -> bool:
    real = os.path.realpath(path)
    disks = [
        each
        for each in psutil.disk_partitions(all=True)
        if real.startswith(os.path.join(each.mountpoint, ""))
    ]
    disk = max(disks, key=lambda each: len(each.mountpoint), default=None)
    return real.startswith("\\\\") or bool(
        disk and (disk.fstype.startswith(_SHARED_DISKS) or "remote" in disk.opts)
    )


class LockProbe:
    def __init__(self, path: str, by_existence: bool, kernel: int) -> None:
        self._wait = LockWait(path, 0, by_existence=by_existence, shared_disk=_on_a_shared_disk(path))
        self._kernel = kernel
        self._holders: list[int] | None = None
        self._surveyed_at = -_SURVEY_EVERY_S
        self._since = 0.0
        self._file: object = None
        self._holder: ProcessProbe | None = None

    def observe(self, now: float, waited: float) -> LockWait | None:
        """Its `seconds` count only while the file and its holder stay the same."""
        wait = self._wait
        try:
            status = os.stat(wait.path)
            if now - self._surveyed_at >= _SURVEY_EVERY_S:
                self._holders = _holders(wait.path, wait.by_existence)
                self._surveyed_at = now
            file = self._holders, status.st_ino, status.st_mtime if wait.by_existence else 0
            if file != self._file:
                self._since = now - waited if self._file is None else now
                self._file = file
            wait = replace(wait, seconds=now - self._since, age=time.time() - status.st_mtime)
            if not self._holders:
                return None if self._holders is None else wait
            return self._with_holder(wait, self._holders[0], now)
        except (psutil.Error, OSError):
            return None

    def _with_holder(self, wait: LockWait, pid: int, now: float) -> LockWait:
        if self._holder is None or self._holder.pid != pid:
            self._holder = ProcessProbe(pid, now)
        words = psutil.Process(pid).cmdline()
        role: Literal["", "a-kernel"] = "a-kernel" if "kernel_launcher" in " ".join(words) else ""
        name = " ".join(os.path.basename(word) for word in words[:2] if "\n" not in word)
        # Even an idle kernel writes a few bytes, to answer Jupyter.
        written = int(proc.read(pid, "io").split()[3]) >> 14 if role and sys.platform == "linux" else None
        holder = self._holder.with_threads(now, pid, written)
        holder = replace(holder, name=name, children=self._holder.children(now, pid))
        return replace(wait, holder=holder, holder_is="this-kernel" if pid == self._kernel else role)
