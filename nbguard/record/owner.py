"""Whose record it is."""

from __future__ import annotations

import os
import socket
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil


def _start_of(process: psutil.Process) -> float:
    # On Linux the time of boot moves whenever the clock is set, so count from it.
    boot = psutil.boot_time() if sys.platform == "linux" else 0.0
    return process.create_time() - boot


def _has_open(process: psutil.Process, path: Path) -> bool:
    return os.path.realpath(path) in (file.path for file in process.open_files())


@dataclass(frozen=True)
class Owner:
    pid: int
    started: float  # with the pid, this identifies a process even when pids are reused
    host: str = ""
    notebook: str = ""
    kernel_id: str = ""  # Jupyter's, which lasts through restarts; empty outside a kernel
    folder: str = ""  # the working directory that it began with
    system_root: str = "/"

    @classmethod
    def this_process(
        cls, notebook: str = "", kernel_id: str = "", system_root: str = "/", folder: str = ""
    ) -> Owner:
        started = _start_of(psutil.Process())
        return cls(os.getpid(), started, socket.gethostname(), notebook, kernel_id, folder, system_root)

    @property
    def here(self) -> bool:
        """The machines of a cluster often share one home folder."""
        return self.host == socket.gethostname()

    def is_alive(self, own_file: Path) -> bool:
        """`own_file` is one that it keeps open. On macOS a step of the clock moves a process's start."""
        try:
            process = psutil.Process(self.pid)
            if process.status() == psutil.STATUS_ZOMBIE:
                return False
            if abs(_start_of(process) - self.started) < 0.05:
                return True
            return sys.platform != "win32" and _has_open(process, own_file)
        except (psutil.Error, OSError, ValueError, OverflowError):
            return False

    def precedes(self, later: Owner) -> bool:
        """Whether both are kernels of one notebook, as far as can be told."""
        if not self.kernel_id:
            return False
        same_name = self.notebook == later.notebook
        return self.kernel_id == later.kernel_id or (
            same_name and (os.path.isabs(self.notebook) or self.folder == later.folder)
        )
