"""Start the companion process from the kernel, and keep it running.

Only on Windows is it the kernel's child.
"""

from __future__ import annotations

import contextlib
import importlib.machinery
import os
import subprocess
import sys
from pathlib import Path

import psutil

from nbguard.record import layout
from nbguard.record.place import environment_without_addresses
from nbguard.record.ring import RingFile

_CODE = "import sys; sys.path += sys.argv[3:]; from nbguard.companion.main import main; main(*sys.argv[1:3])"


def _folders() -> list[str]:
    """Return the folders that the companion may import from, beyond Python's own library."""
    folders = [str(Path(__file__).parents[2])]
    binding = importlib.machinery.PathFinder.find_spec("pynvml")
    if binding and binding.origin:
        folders.append(str(Path(binding.origin).parent))
    return folders


def launch(ring: RingFile, source: int, former: int, terminal: int) -> psutil.Process | None:
    """Start a companion, and return it, or None if that fails.

    It reads the descriptor `source`, and passes the text on to `terminal` during a guard and to `former`
    between guards.
    """
    python = sys.executable
    if sys.platform == "win32":  # a virtual environment's python.exe is only a launcher for this one
        python = getattr(sys, "_base_executable", python)
    folders = _folders()
    ring.words[layout.COMPANION] = 0
    try:
        started = psutil.Popen(
            [python, "-I", "-S", "-c", _CODE, ring.path, str(os.getpid()), *folders],
            stdin=source,
            stdout=former,
            stderr=terminal,
            cwd=folders[0],
            env=environment_without_addresses(),
            start_new_session=True,  # Jupyter interrupts and kills the kernel's whole group
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        if sys.platform == "win32":
            return started
        started.wait()
        pid = ring.words[layout.COMPANION]
        return psutil.Process(pid) if pid else None
    except (psutil.Error, OSError):
        return None


def resume(companion: psutil.Process) -> bool:
    """Resume the companion if it is suspended. Return whether it lives."""
    try:
        status = companion.status()
        if status == psutil.STATUS_ZOMBIE or not companion.is_running():
            _reap(companion)
            return False
        if status == psutil.STATUS_STOPPED:
            companion.resume()
    except psutil.NoSuchProcess:
        return False
    except (psutil.Error, OSError):  # the kernel may have no descriptor left to ask with
        return True
    return True


def _reap(companion: psutil.Process) -> None:
    """Collect a dead companion. That falls to a kernel that is a container's first process."""
    with contextlib.suppress(psutil.Error):
        if companion.is_running():
            companion.wait(0)
