"""What a thread is waiting for, and whether anything could end that wait."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Literal

from nbguard.model.code import Frames, Thread
from nbguard.model.evidence import Evidence, Loader, Worker
from nbguard.model.process import Process

Kind = Literal["lock", "pipe", "child", "sleep", "socket", "disk", "person", "running", "unknown"]
BLOCKING = ("lock", "pipe", "child")
BLOCKED_S = 10.0
BUSY_S = 60.0
TIMES_USUAL = 5  # before a wait is a warning
_RECENT_S = 2.0  # a process that was active this recently may be about to release something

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
_BY_WCHAN: tuple[tuple[str, Kind], ...] = (
    ("nanosleep|sigtimedwait|pause", "sleep"),
    ("pipe_(read|write|wait)|wait_for_partner|fifo_open", "pipe"),
    ("locks_lock|flock|fcntl_setlk", "lock"),
    ("^do_wait|kernel_wait", "child"),
    ("poll|select|unix_stream|wait_woken|sk_wait|sock_|inet_|skb_", "socket"),
)
_BY_SOURCE: tuple[tuple[str, Kind], ...] = (
    (_SLEEP, "sleep"),
    (r"in iter\(taskqueue\.get, None\):", "lock"),  # a Pool's own thread, with no task to hand out
    (r"\.(recv|recv_into|recvfrom|accept|connect|sendall|select)\(", "socket"),
    (
        r"^with [\w.\[\]'\"]+:|\.acquire\(|_semlock\.|mutex_lock\(|_wait_for_tstate_lock|_handle\.join\(",
        "lock",
    ),
)


def with_a_person(frames: Frames) -> bool:
    """At `input()`, or paused in a debugger."""
    return any(
        frame.function in ("_input_request", "do_wait_suspend")
        or (frame.function == "interaction" and frame.within("/pdb.py", "/debugger.py"))
        for frame in frames
    )


def at_result_queue(frames: Frames) -> bool:
    """Waiting for a worker's answer, as opposed to sampling, starting or loading in the kernel."""
    return any(frame.function == "_try_get_data" for frame in frames)


def kind_of(thread: Thread) -> Kind:
    top = thread.frames[-1] if thread.frames else None
    if with_a_person(thread.frames):
        return "person"
    if thread.state in ("R", "D", "t"):
        return "disk" if thread.state == "D" else "running"
    if "futex" in thread.wchan:
        return "sleep" if (_has_deadline(thread.frames) if thread.timed is None else thread.timed) else "lock"
    on_a_pipe = top is not None and top.within(*_CONNECTIONS) and top.function != "accept"
    if on_a_pipe and top is not None and top.function != "wait" and not top.function.endswith("_wait"):
        return "pipe"  # a duplex Pipe is a socket underneath, but only a relative writes to it
    if any(f.function == "_wait_for_updates" and f.within("/multiprocessing/pool.py") for f in thread.frames):
        return "pipe"
    if "select" in thread.wchan and top is not None and re.search(_SLEEP, top.source):
        return "sleep"  # as Python 3.10 does it
    for pattern, kind in _BY_WCHAN:
        if re.search(pattern, thread.wchan):
            return kind
    if top is None:
        return "unknown"
    if top.within("/socket.py", "/ssl.py", "/selectors.py"):
        return "socket"
    if re.search(r"flock\(|lockf\(|locking\(|(?i:file_?lock)", top.source):
        return "unknown"  # any program may hold a file's lock
    kind = next((kind for pattern, kind in _BY_SOURCE if re.search(pattern, top.source)), "unknown")
    return "sleep" if kind == "lock" and _has_deadline(thread.frames) else kind


def _has_deadline(frames: Frames) -> bool:
    """Guessed from the source, where the system does not say."""
    if not frames:
        return True
    if frames[-1].function in ("join", "_wait_for_tstate_lock") and frames[-1].within("/threading.py"):
        callers = [frame for frame in frames if not frame.within("/threading.py")]
        return not (callers and ".join()" in callers[-1].source)
    return bool(re.search(r"timeout|acquire\(True, ", frames[-1].source))


def in_native_code(thread: Thread) -> bool:
    """It waits for a lock that its Python line does not mention, such as a thread pool's."""
    if not thread.frames or "futex" not in thread.wchan:
        return False
    top = thread.frames[-1]
    return not (top.within("/threading.py") or re.search(r"^with |\.(acquire|get)\(|lock", top.source))


def is_private(thread: Thread) -> bool:
    """Only its own process can end its wait. Where the system does not say, `threading`'s waits are so."""
    if thread.private is None:
        return bool(thread.frames) and thread.frames[-1].within("/threading.py")
    return thread.private


def _is_held(thread: Thread) -> bool:
    """In a wait that only the kernel or one of its descendants could end."""
    return kind_of(thread) in BLOCKING and not thread.exposed


def could_act(process: Process) -> bool:
    if process.stopped:
        return False
    threads = [thread for thread in process.threads if thread.role != "service"]
    idle = process.still_for >= _RECENT_S and not process.expects_signal
    return not (idle and threads and all(map(_is_held, threads)))


def releasers(process: Process, neighbours: Iterable[Process] = ()) -> Iterator[str]:
    """Whatever is still able to end the subject thread's wait. Sleeping counts as able."""
    subject = process.subject
    native = subject is not None and in_native_code(subject)
    if process.expects_signal:
        yield "a signal"
    for thread in process.threads:
        kind = kind_of(thread)
        # A native thread can release only a native lock, and many idle on a timer for ever.
        able = not _is_held(thread) if thread.frames else native and kind in ("socket", "disk", "running")
        if thread.role == "other" and able:
            yield f"thread {thread.name}"
    # A thread that waits on a pipe passes on what another process sends it.
    relayed = any(
        thread.role == "other" and kind_of(thread) in ("pipe", "child") for thread in process.threads
    )
    if subject is not None and is_private(subject) and not relayed:
        return
    for other in (*process.children, *neighbours):
        if could_act(other):
            yield f"process {other.pid} ({other.name})" if other.name else f"process {other.pid}"


def is_blocked(process: Process, neighbours: Iterable[Process] = ()) -> bool:
    """On a lock, queue or pipe that nothing in sight could release. Says nothing of how long."""
    subject = process.subject
    if process.stopped:
        return True
    if subject is None or not _is_held(subject) or process.may_be_waking:
        return False
    return next(releasers(process, neighbours), None) is None


def only_awaits_children(process: Process) -> bool:
    """It will do nothing more until a process that it has started does."""
    if (subject := process.subject) is None or any(releasers(replace(process, children=()))):
        return False
    return kind_of(subject) in BLOCKING or any(frame.within(*LAUNCHERS) for frame in subject.frames)


def in_a_sleep(thread: Thread) -> bool:
    """And not in some other wait that has a time limit."""
    return kind_of(thread) == "sleep" and bool(re.search("nanosleep|select", thread.wchan))


def doing(process: Process) -> str:
    """A phrase that follows "it is"."""
    if process.stopped:
        return "stopped by a signal (SIGSTOP)"
    if process.still_for < _RECENT_S and process.cpu_percent >= 5:
        return f"computing ({process.cpu_percent:.0f}% of a core)"
    frames = process.subject.frames if process.subject else ()
    if any(frame.function == "wait" and frame.within(*_CONNECTIONS) for frame in frames):
        return "waiting for another process"
    phrases: dict[Kind, str] = {
        "lock": "waiting for a lock or a queue",
        "pipe": "waiting on a pipe",
        "child": "waiting for another program",
        "sleep": "sleeping, or waiting with a time limit",
        "socket": "waiting on a socket or the network",
        "disk": "waiting for the disk",
    }
    return phrases.get(kind_of(process.subject) if process.subject else "unknown", "using almost no CPU")


def neighbours(worker: Worker, loader: Loader, evidence: Evidence) -> list[Process]:
    """The other processes that might hold what this worker waits for."""
    kernel = evidence.kernel
    helpers = tuple(t for t in kernel.threads if not at_result_queue(t.frames) and t.frames)
    siblings = [w.process for w in loader.workers if w is not worker and w.phase != "idle" and not w.ended]
    # A sibling's native threads and its sender idle all the time; its own loop is what counts.
    siblings = [replace(p, threads=tuple(t for t in p.threads if t.frames)) for p in siblings]
    return [*siblings, *kernel.children, *([replace(kernel, threads=helpers)] if helpers else [])]
