"""What a thread is waiting for, and whether anything could end that wait.

A process's "subject" is the thread whose wait matters, such as the cell's. A thread's `wchan` is the function
of the operating system that it sleeps in, which only Linux shows.
"""

from __future__ import annotations

import enum
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from nbguard.model.code import Frames, Thread
from nbguard.model.evidence import Loader, Worker
from nbguard.model.process import Process


class Activity(enum.Enum):
    """What a thread is doing, or waiting for."""

    LOCK = enum.auto()  # a lock or a queue, with no time limit
    PIPE = enum.auto()
    CHILD = enum.auto()  # the end of a child process
    SLEEP = enum.auto()  # also a wait for a lock that has a time limit
    SOCKET = enum.auto()
    DISK = enum.auto()
    PERSON = enum.auto()  # at input(), or paused in a debugger
    RUNNING = enum.auto()
    UNKNOWN = enum.auto()


BLOCKING = (Activity.LOCK, Activity.PIPE, Activity.CHILD)  # only another thread or process can end these
BLOCKED_S = 10.0  # a wait that nothing could end is reported after this long
BUSY_S = 60.0  # a wait that may still end is reported after this long
TIMES_USUAL = 5  # either must also have lasted this many times as long as the longest earlier one
_RECENT_S = 2.0  # a process that was active this recently may be about to release something

# The files in which a thread waits for processes that it has started.
LAUNCHERS = (
    "/torch/multiprocessing/spawn.py",
    "/torch/distributed/launcher/",
    "/multiprocessing/popen_",
    "/subprocess.py",
    "/IPython/utils/_process_",
    "/IPython/core/magics/script.py",
    "/google/colab/_system_commands.py",
)
_CONNECTIONS = ("/multiprocessing/connection.py", "/multiprocess/connection.py")
_SLEEP = r"\bsleep\("
_BY_WCHAN: tuple[tuple[str, Activity], ...] = (
    ("nanosleep|sigtimedwait|pause", Activity.SLEEP),
    ("pipe_(read|write|wait)|wait_for_partner|fifo_open", Activity.PIPE),
    ("locks_lock|flock|fcntl_setlk", Activity.LOCK),
    ("^do_wait|kernel_wait", Activity.CHILD),
    ("poll|select|unix_stream|wait_woken|sk_wait|sock_|inet_|skb_", Activity.SOCKET),
)
_BY_SOURCE: tuple[tuple[str, Activity], ...] = (
    (_SLEEP, Activity.SLEEP),
    (r"in iter\(taskqueue\.get, None\):", Activity.LOCK),  # a Pool's own thread, with no task to hand out
    (r"\.(recv|recv_into|recvfrom|accept|connect|sendall|select)\(", Activity.SOCKET),
    (
        r"^with [\w.\[\]'\"]+:|\.acquire\(|_semlock\.|mutex_lock\(|_wait_for_tstate_lock|_handle\.join\(",
        Activity.LOCK,
    ),
)


def with_a_person(frames: Frames) -> bool:
    """Return whether the thread is at `input()`, or paused in a debugger."""
    return any(
        frame.function in ("_input_request", "do_wait_suspend")
        or (frame.function == "interaction" and frame.within("/pdb.py", "/debugger.py"))
        for frame in frames
    )


def at_result_queue(frames: Frames) -> bool:
    """Return whether the thread waits for a worker's batch, and is not sampling, starting or loading."""
    return any(frame.function == "_try_get_data" for frame in frames)


def kind_of(thread: Thread) -> Activity:
    """Return what a thread is doing, from what the system says of it, or else from its Python line."""
    if with_a_person(thread.frames):
        return Activity.PERSON
    if thread.state == "D":
        return Activity.DISK
    if thread.state in ("R", "t"):
        return Activity.RUNNING
    if "futex" in thread.wchan:
        timed = _has_deadline(thread.frames) if thread.timed is None else thread.timed
        return Activity.SLEEP if timed else Activity.LOCK
    if _is_on_a_pipe(thread.frames):
        return Activity.PIPE
    if "select" in thread.wchan and thread.frames and re.search(_SLEEP, thread.frames[-1].source):
        return Activity.SLEEP  # Python 3.10 sleeps by calling select()
    for pattern, kind in _BY_WCHAN:
        if re.search(pattern, thread.wchan):
            return kind
    return _kind_by_source(thread.frames)


def _is_on_a_pipe(frames: Frames) -> bool:
    """Return whether the thread is using one of multiprocessing's pipes.

    A duplex Pipe is a socket underneath, but only a related process writes to it.
    """
    if not frames:
        return False
    top = frames[-1]
    if top.within(*_CONNECTIONS):
        polls = top.function == "wait" or top.function.endswith("_wait")
        if not polls and top.function != "accept":
            return True
    return any(
        frame.function == "_wait_for_updates" and frame.within("/multiprocessing/pool.py") for frame in frames
    )


def _kind_by_source(frames: Frames) -> Activity:
    if not frames:
        return Activity.UNKNOWN
    top = frames[-1]
    if top.within("/socket.py", "/ssl.py", "/selectors.py"):
        return Activity.SOCKET
    if re.search(r"flock\(|lockf\(|locking\(|(?i:file_?lock)", top.source):
        return Activity.UNKNOWN  # any program may hold a file's lock
    for pattern, kind in _BY_SOURCE:
        if re.search(pattern, top.source):
            if kind is Activity.LOCK and _has_deadline(frames):
                return Activity.SLEEP
            return kind
    return Activity.UNKNOWN


def _has_deadline(frames: Frames) -> bool:
    """Guess from the source whether a wait has a time limit, for when the system does not say."""
    if not frames:
        return True
    if frames[-1].function in ("join", "_wait_for_tstate_lock") and frames[-1].within("/threading.py"):
        callers = [frame for frame in frames if not frame.within("/threading.py")]
        return not (callers and ".join()" in callers[-1].source)
    return bool(re.search(r"timeout|acquire\(True, ", frames[-1].source))


def in_native_code(thread: Thread) -> bool:
    """Return whether it waits for a lock that its Python line does not mention, such as a thread pool's."""
    if not thread.frames or "futex" not in thread.wchan:
        return False
    top = thread.frames[-1]
    return not (top.within("/threading.py") or re.search(r"^with |\.(acquire|get)\(|lock", top.source))


def is_private(thread: Thread) -> bool:
    """Return whether only the thread's own process can end its wait.

    Where the system does not say, the waits in `threading` count as private.
    """
    if thread.private is None:
        return bool(thread.frames) and thread.frames[-1].within("/threading.py")
    return thread.private


def _is_held(thread: Thread) -> bool:
    """Return whether it is in a wait that only the kernel or one of its descendants could end."""
    return kind_of(thread) in BLOCKING and not thread.exposed


def could_act(process: Process) -> bool:
    """Return whether the process may still do something, and so end another one's wait."""
    if process.stopped:
        return False
    threads = [thread for thread in process.threads if thread.role != "service"]
    idle = process.still_for >= _RECENT_S and not process.expects_signal
    return not (idle and threads and all(map(_is_held, threads)))


def _could_release(thread: Thread, native_lock: bool) -> bool:
    if thread.frames:
        return not _is_held(thread)
    # A native thread can release only a native lock, and many idle on a timer for ever.
    return native_lock and kind_of(thread) in (Activity.SOCKET, Activity.DISK, Activity.RUNNING)


def releasers(process: Process, neighbours: Iterable[Process] = ()) -> Iterator[str]:
    """Yield the name of each thing that could still end the subject's wait, even if it is asleep now."""
    subject = process.subject
    native_lock = subject is not None and in_native_code(subject)
    if process.expects_signal:
        yield "a signal"
    other_threads = [thread for thread in process.threads if thread.role == "other"]
    for thread in other_threads:
        if _could_release(thread, native_lock):
            yield f"thread {thread.name}"
    # A thread that waits on a pipe passes on what another process sends it.
    relayed = any(kind_of(thread) in (Activity.PIPE, Activity.CHILD) for thread in other_threads)
    if subject is not None and is_private(subject) and not relayed:
        return
    for other in (*process.children, *neighbours):
        if could_act(other):
            yield f"process {other.pid} ({other.name})" if other.name else f"process {other.pid}"


def is_blocked(process: Process, neighbours: Iterable[Process] = ()) -> bool:
    """Return whether the process is stopped, or waits on a lock, queue or pipe that nothing could release.

    This says nothing of how long it has waited.
    """
    subject = process.subject
    if process.stopped:
        return True
    if subject is None or not _is_held(subject) or process.may_be_waking:
        return False
    return next(releasers(process, neighbours), None) is None


def is_blocked_for_good(process: Process, parent_waits: bool) -> bool:
    """Return whether a child process is blocked, and its parent will not end that wait either."""
    subject = process.subject
    return subject is not None and is_blocked(process) and (parent_waits or is_private(subject))


def only_awaits_children(process: Process) -> bool:
    """Return whether the process will do nothing more until a process that it has started does."""
    subject = process.subject
    if subject is None or any(releasers(replace(process, children=()))):
        return False
    return kind_of(subject) in BLOCKING or any(frame.within(*LAUNCHERS) for frame in subject.frames)


def in_a_sleep(thread: Thread) -> bool:
    """Return whether the thread is in a real sleep, and not in some other wait that has a time limit."""
    return kind_of(thread) is Activity.SLEEP and bool(re.search("nanosleep|select", thread.wchan))


def doing(process: Process) -> str:
    """Describe what the process is doing, in words that can follow "it is"."""
    if process.stopped:
        return "stopped by a signal (SIGSTOP)"
    if process.still_for < _RECENT_S and process.cpu_percent >= 5:
        return f"computing ({process.cpu_percent:.0f}% of a core)"
    frames = process.subject.frames if process.subject else ()
    if any(frame.function == "wait" and frame.within(*_CONNECTIONS) for frame in frames):
        return "waiting for another process"
    phrases: dict[Activity, str] = {
        Activity.LOCK: "waiting for a lock or a queue",
        Activity.PIPE: "waiting on a pipe",
        Activity.CHILD: "waiting for another program",
        Activity.SLEEP: "sleeping, or waiting with a time limit",
        Activity.SOCKET: "waiting on a socket or the network",
        Activity.DISK: "waiting for the disk",
    }
    kind = kind_of(process.subject) if process.subject else Activity.UNKNOWN
    return phrases.get(kind, "using almost no CPU")


def without_native_threads(process: Process) -> Process:
    return replace(process, threads=tuple(thread for thread in process.threads if thread.frames))


def neighbours(worker: Worker, loader: Loader, kernel: Process) -> list[Process]:
    """Return the other processes that might hold what this worker waits for."""
    # A sibling's native threads and its sender idle all the time; its own loop is what counts.
    found = [
        without_native_threads(sibling.process)
        for sibling in loader.workers
        if sibling is not worker and sibling.phase != "idle" and not sibling.ended
    ]
    found += kernel.children
    helpers = [thread for thread in kernel.threads if thread.frames and not at_result_queue(thread.frames)]
    if helpers:
        found.append(replace(kernel, threads=tuple(helpers)))
    return found
