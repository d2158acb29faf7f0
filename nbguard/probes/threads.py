"""What Linux says of a thread's wait. Elsewhere these functions add nothing."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import sys
from collections.abc import Iterable
from dataclasses import replace

from nbguard.model.code import Thread
from nbguard.probes import proc

# Each thread that waits for a held GIL wakes 200 times a second, which takes up to this share of a core.
POLLING_SHARE = 0.02
_FUTEX_PRIVATE = 128
_ON_A_DESCRIPTOR = re.compile(
    "pipe_(read|write|wait)|wait_for_partner|fifo_open|locks_lock|flock|fcntl_setlk"
)
_SERVICE_NAMES = ("ZMQbg", "cuda", "jemalloc", "nbguard")
_SERVICE_FILES = (
    "/ipykernel/",
    "/tornado/platform/asyncio.py",  # its selector thread, on Windows
    "/IPython/core/history.py",
    "/multiprocessing/resource_sharer.py",
    "/torch/utils/data/_utils/pin_memory.py",
    "/tqdm/_monitor.py",
    "/debugpy/",
    "/google/colab/",
    "/nbguard/agent/stacks.py",
)


def _read(pid: int, thread: int, name: str) -> str:
    try:
        return proc.stat(pid, thread).state if name == "stat" else proc.read(pid, name, thread)
    except OSError:
        return ""


def is_runnable(pid: int, thread: int) -> bool:
    return _read(pid, thread, "stat") in ("R", "D")


def native_name(pid: int, thread: int) -> str:
    return _read(pid, thread, "comm")


def is_service(thread: Thread) -> bool:
    """Whether it only keeps Jupyter, torch or nbguard going, and so can release nothing."""
    if any(frame.origin == "user" for frame in thread.frames):
        return False
    # ipykernel 6 starts every thread through run_closure.
    frames = [frame for frame in thread.frames if frame.function != "run_closure"]
    return thread.name.startswith(_SERVICE_NAMES) or any(frame.within(*_SERVICE_FILES) for frame in frames)


def with_wait(pid: int, thread: Thread, root: int = 0) -> Thread:
    """With `root`, the kernel's pid, also whether a stranger to it could end the wait."""
    wchan = _read(pid, thread.native_id, "wchan").removeprefix("0")
    thread = replace(thread, state=_read(pid, thread.native_id, "stat"), wchan=wchan)
    first = None
    futex = "futex" in wchan
    shared = bool(_ON_A_DESCRIPTOR.search(wchan))
    # Only multiprocessing's sockets count as pipes, and the others are not worth a survey.
    shared |= bool(wchan and thread.frames) and thread.frames[-1].within("/multiprocessing/connection.py")
    shared &= not re.search("poll|select", wchan)  # these wait for several, and name none
    if futex or shared:
        with contextlib.suppress(ValueError):  # it has woken, or the system does not tell
            first, operation, _, deadline = call_arguments(pid, thread.native_id)[:4]
            if futex:
                thread = replace(thread, timed=deadline != 0, private=bool(operation & _FUTEX_PRIVATE))
                shared = not (thread.private or thread.timed)
    if root and shared:
        from nbguard.probes.sharing import is_exposed  # the companion never needs it, and has no psutil

        thread = replace(thread, exposed=is_exposed(pid, first, futex, root))
    return thread


def all_threads(pid: int, known: Iterable[Thread], root: int, most: int = 128) -> tuple[Thread, ...]:
    """The `known` threads and the process's native ones, each with its wait and its role."""
    threads = list(known)
    with contextlib.suppress(OSError):
        native = proc.threads(pid) - {thread.native_id for thread in threads}
        threads += [Thread(native_name(pid, id_), native_id=id_) for id_ in sorted(native)[:most]]
    return tuple(
        replace(thread, role="service", frames=())
        if thread.role != "subject" and is_service(thread)
        else with_wait(pid, thread, root)
        for thread in threads
    )


def catches(pid: int, number: int) -> bool:
    """False where the process has reset its handler, so that the signal would kill it."""
    with contextlib.suppress(OSError):
        return proc.has_signal(pid, "SigCgt", number)
    return not os.path.exists("/proc/self")  # elsewhere we use a signal that is ignored by default


def may_have_alarm(pid: int) -> bool:
    """Another process's timer cannot be read, but its handler shows."""
    return sys.platform == "linux" and catches(pid, signal.SIGALRM)


def signal_through(pid: int, thread: int, number: int) -> None:
    """On Linux this wakes that thread of ours and no other, so no native wait of the user's is cut short."""
    if catches(pid, number):
        with contextlib.suppress(OSError):
            os.kill(thread if os.path.exists(f"/proc/{pid}/task/{thread}") else pid, number)


def call_arguments(pid: int, thread: int) -> tuple[int, ...]:
    """Of the system call that it sleeps in. There are none if it has woken, or the system does not tell."""
    with contextlib.suppress(ValueError):
        return tuple(int(word, 16) for word in _read(pid, thread, "syscall").split()[1:7])
    return ()


def reads_a_terminal(pid: int, thread: Thread) -> bool:
    """With no time limit, and waiting for nothing else."""
    if len(arguments := call_arguments(pid, thread.native_id)) < 6:
        return False
    reads = re.search("wait_woken|tty_read", thread.wchan)
    selects = re.search("poll|select", thread.wchan) and arguments[0] == 1 and not arguments[4]  # readline
    with contextlib.suppress(OSError):
        if reads or selects:
            return os.readlink(f"/proc/{pid}/fd/{arguments[0] if reads else 0}").startswith(
                ("/dev/pts/", "/dev/tty")
            )
    return False
