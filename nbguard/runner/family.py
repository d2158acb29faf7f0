"""Find and end every process that a run's kernels have started, and no other.

A process is ours if it was seen to descend from one that is, or if it has inherited a variable whose value
only this run knows. So the workers of a killed kernel are found, though they have a new parent by then.
"""

from __future__ import annotations

import contextlib
import secrets
import time

import psutil

from nbguard.probes.processes import ALERT_SENDER

_VARIABLE = "NBGUARD_RUN_ID"
_DYING_S = 5.0
_POLL_S = 0.05


def _lives(process: psutil.Process) -> bool:
    """psutil tells a process from a later one with the same pid, here and in `kill`."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _sends_alerts(process: psutil.Process) -> bool:
    try:
        return ALERT_SENDER in process.cmdline()
    except (psutil.Error, OSError):
        return False


def _with_descendants(processes: set[psutil.Process]) -> set[psutil.Process]:
    found: set[psutil.Process] = set()
    for process in sorted(filter(_lives, processes), key=lambda each: each.pid):
        if process not in found:
            found.add(process)
            with contextlib.suppress(psutil.Error, OSError):
                found.update(process.children(recursive=True))
    return found


class Family:
    def __init__(self) -> None:
        self.variables = {_VARIABLE: secrets.token_hex(16)}  # for each kernel's environment
        self._members: set[psutil.Process] = set()
        # The senders of alerts count too. Both tell of their kernel's death, and then leave by themselves.
        self._companions: set[psutil.Process] = set()

    def add(self, pid: int) -> None:
        with contextlib.suppress(psutil.Error, OSError):
            self._members.add(psutil.Process(pid))

    def note_companion(self, pid: int) -> None:
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if process not in self._companions and self._is_marked(process):
                self._companions.add(process)

    def follow(self) -> None:
        """Note the descendants, since one may clear its environment and lose its parent."""
        self._members = _with_descendants(self._members)

    def _is_marked(self, process: psutil.Process) -> bool:
        try:
            return process.environ().get(_VARIABLE) == self.variables[_VARIABLE]
        except (psutil.Error, OSError):
            return False

    def _living(self) -> set[psutil.Process]:
        found = set(self._members)
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                if self._is_marked(process):
                    found.add(process)
        return set(filter(_lives, _with_descendants(found)))

    def end_workers(self) -> None:
        """Kill all but the companions, and wait until they have gone. One may start another meanwhile."""
        self._companions.update(filter(_sends_alerts, self._living()))
        self._kill_the_rest()

    def _kill_the_rest(self) -> None:
        deadline = time.monotonic() + _DYING_S
        while time.monotonic() < deadline:
            self._members = self._living() - _with_descendants(self._companions)
            if not self._members:
                return
            for process in self._members:
                with contextlib.suppress(psutil.Error, OSError):
                    process.kill()
            time.sleep(_POLL_S)

    def end_all(self, patience_s: float) -> None:
        """Give the companions so long to leave, and kill whatever is left."""
        deadline = time.monotonic() + patience_s
        while any(map(_lives, self._companions)) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        self._companions = set()
        self._kill_the_rest()
