"""In the companion: wait for the kernel to die, and write down what can be known only at that moment."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import struct
import sys
import time
from pathlib import Path
from typing import Any

from nbguard.probes import proc
from nbguard.probes.cgroups import Cgroups
from nbguard.probes.threads import POLLING_SHARE, signal_through
from nbguard.record import layout
from nbguard.record.files import read_json, write_whole
from nbguard.record.ring import RingFile

_LOOK_EVERY_S = 2.0
_STILL_LOOKS = 3
_IDLE_S = POLLING_SHARE * _LOOK_EVERY_S + 0.005  # of CPU, which is counted in steps of 10 ms
_PIDFD_GET_INFO = 0xC040FF0B
_INFO_EXIT = 8
_PIDFD_OPEN = 434  # the system call's number, on x86, Arm, POWER and RISC-V alike


def hold(kernel: int) -> int | None:
    """A handle on the process, which must be taken while it lives. Linux has them since 5.3."""
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            import _winapi

            return _winapi.OpenProcess(_winapi.SYNCHRONIZE | 0x1000, False, kernel)  # and may query it
        if sys.platform == "linux" and hasattr(os, "pidfd_open"):
            return os.pidfd_open(kernel)
        if sys.platform == "linux":  # conda's Python is built without it
            import ctypes

            if (descriptor := ctypes.CDLL(None).syscall(_PIDFD_OPEN, kernel, 0)) >= 0:
                return int(descriptor)
    return None


def await_death(kernel: int, handle: int | None, folder: str) -> None:
    facts = _wait(kernel, handle, folder) | {"at": time.time()}
    with contextlib.suppress(OSError, ValueError):
        if owner := read_json(Path(folder, layout.OWNER)):  # else it has left in good order
            facts["oom_kills"] = Cgroups(Path(owner["system_root"])).oom_kills()
            write_whole(Path(folder, layout.END), json.dumps(facts))


def _wait(kernel: int, handle: int | None, folder: str) -> dict[str, Any]:
    if sys.platform == "win32":
        import _winapi

        if handle is None:
            return {}
        _winapi.WaitForSingleObject(handle, _winapi.INFINITE)
        return {"exit_code": _winapi.GetExitCodeProcess(handle)}
    if sys.platform != "linux":
        exited = select.kevent(kernel, select.KQ_FILTER_PROC, select.KQ_EV_ADD, select.KQ_NOTE_EXIT)
        with contextlib.suppress(ProcessLookupError):
            select.kqueue().control([exited], 1)
        return {}
    with contextlib.suppress(ImportError, OSError, ValueError):
        journal = RingFile(os.path.join(folder, layout.JOURNAL), writable=False)
        _watch_for_freezes(kernel, handle, journal.words)
    while _outlives_a_pause(kernel, handle):
        pass
    return _read_zombie(kernel) or _read_handle(handle)


def _lives(kernel: int) -> bool:
    try:
        return proc.stat(kernel).state not in ("Z", "X")
    except (OSError, IndexError):
        return False


def _outlives_a_pause(kernel: int, ending: int | None) -> bool:
    if ending is not None:
        return not select.select([ending], [], [], _LOOK_EVERY_S)[0]
    until = time.monotonic() + _LOOK_EVERY_S
    while _lives(kernel) and time.monotonic() < until:
        time.sleep(0.05)
    return _lives(kernel)


def _watch_for_freezes(kernel: int, ending: int | None, counters: memoryview) -> None:
    """Until it dies. A frozen kernel gets restarted, so have it write its stacks while it still can."""
    still = beat = 0
    before: dict[int, float] = {}
    while _outlives_a_pause(kernel, ending):
        in_a_cell = counters[layout.RUNNING] or counters[layout.RECORDING]
        silent = counters[layout.HEARTBEAT] == beat and in_a_cell
        beat = counters[layout.HEARTBEAT]
        cpu = _cpu_by_thread(kernel) if silent else {}
        idle = all(used - before.get(thread, used) < _IDLE_S for thread, used in cpu.items())
        still = still + 1 if silent and idle and proc.stat(kernel).state == "S" else 0
        before = cpu
        if still == _STILL_LOOKS and (number := counters[layout.STACK_SIGNAL]):
            signal_through(kernel, counters[layout.WATCHDOG_THREAD], number)


def _cpu_by_thread(pid: int) -> dict[int, float]:
    cpu = {}
    for thread in proc.threads(pid):
        with contextlib.suppress(OSError):
            cpu[thread] = proc.stat(pid, thread).cpu
    return cpu


def _read_zombie(kernel: int) -> dict[str, Any]:
    """Linux shows a process's exit status until its parent collects it."""
    with contextlib.suppress(OSError, ValueError, IndexError):
        if (stat := proc.stat(kernel)).state == "Z":
            interrupted = proc.has_signal(kernel, "ShdPnd", signal.SIGINT)
            return {"exit_code": os.waitstatus_to_exitcode(stat.exit_status), "interrupted": interrupted}
    return {}


def _read_handle(handle: int | None) -> dict[str, Any]:
    """From Linux 6.15, the handle keeps the status after the parent has collected it."""
    if sys.platform == "linux" and handle is not None:
        import fcntl

        with contextlib.suppress(OSError, ValueError):
            answer = fcntl.ioctl(handle, _PIDFD_GET_INFO, struct.pack("Q56x", _INFO_EXIT))
            known, status = struct.unpack("Q52xi", answer)
            if known & _INFO_EXIT:
                return {"exit_code": os.waitstatus_to_exitcode(status)}
    return {}
