"""Read from Linux what a thread is waiting for. On other systems these functions add nothing.

`wchan` is the name of the function in Linux where a thread sleeps. A *futex* is the wait behind a lock.
"""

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
_SERVICE_NAMES = ("ZMQbg", "cuda", "jemalloc", "nbguard", "pt_tcpstore")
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
    """Return whether the thread only keeps Jupyter, torch or nbguard going, and so can end no wait."""
    if any(frame.origin == "user" for frame in thread.frames):
        return False
    # ipykernel 6 starts every thread through run_closure.
    frames = [frame for frame in thread.frames if frame.function != "run_closure"]
    return thread.name.startswith(_SERVICE_NAMES) or any(frame.within(*_SERVICE_FILES) for frame in frames)


def _waits_on_one_descriptor(thread: Thread) -> bool:
    if not thread.wchan or re.search("poll|select", thread.wchan):  # these wait for several, and name none
        return False
    if _ON_A_DESCRIPTOR.search(thread.wchan):
        return True
    # Only multiprocessing's sockets count as pipes. Others are not worth a search for their holder.
    return bool(thread.frames) and thread.frames[-1].within("/multiprocessing/connection.py")


def with_wait(pid: int, thread: Thread, root: int = 0) -> Thread:
    """Return the thread with its state and its wait filled in.

    If `root`, the kernel's pid, is given, also find out whether an unrelated process could end the wait.
    """
    wchan = _read(pid, thread.native_id, "wchan").removeprefix("0")
    thread = replace(thread, state=_read(pid, thread.native_id, "stat"), wchan=wchan)
    first = None
    futex = "futex" in wchan
    shared = _waits_on_one_descriptor(thread)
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
    """Return the `known` threads and the process's native ones, each with its wait and its role."""
    threads = list(known)
    with contextlib.suppress(OSError):
        native = proc.threads(pid) - {thread.native_id for thread in threads}
        threads += [Thread(native_name(pid, id_), native_id=id_) for id_ in sorted(native)[:most]]
    described = []
    for thread in threads:
        if thread.role != "subject" and is_service(thread):
            described.append(replace(thread, role="service", frames=()))
        else:
            described.append(with_wait(pid, thread, root))
    return tuple(described)


def catches(pid: int, number: int) -> bool:
    """Return whether the process handles this signal. If it has reset its handler, the signal kills it."""
    with contextlib.suppress(OSError):
        return proc.has_signal(pid, "SigCgt", number)
    return not os.path.exists("/proc/self")  # elsewhere we use a signal that is ignored by default


def may_have_alarm(pid: int) -> bool:
    """Return whether the process handles SIGALRM. Another process's timer itself cannot be read."""
    return sys.platform == "linux" and catches(pid, signal.SIGALRM)


def signal_through(pid: int, thread: int, number: int) -> None:
    """Signal a process by way of one of our threads in it.

    On Linux this wakes that thread and no other, so no native wait of the user's is cut short.
    """
    if catches(pid, number):
        with contextlib.suppress(OSError):
            os.kill(thread if os.path.exists(f"/proc/{pid}/task/{thread}") else pid, number)


def call_arguments(pid: int, thread: int) -> tuple[int, ...]:
    """Return the arguments of the system call that the thread sleeps in.

    There are none if it has woken, or if the system does not tell.
    """
    with contextlib.suppress(ValueError):
        return tuple(int(word, 16) for word in _read(pid, thread, "syscall").split()[1:7])
    return ()


def reads_a_terminal(pid: int, thread: Thread) -> bool:
    """Return whether the thread waits for a terminal and nothing else, with no time limit."""
    arguments = call_arguments(pid, thread.native_id)
    if len(arguments) < 6:
        return False
    first, _, _, _, timeout, _ = arguments
    if re.search("wait_woken|tty_read", thread.wchan):
        descriptor = first
    elif re.search("poll|select", thread.wchan) and first == 1 and not timeout:
        descriptor = 0  # readline calls select() on standard input alone
    else:
        return False
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{pid}/fd/{descriptor}").startswith(("/dev/pts/", "/dev/tty"))
    return False
