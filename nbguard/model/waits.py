"""What a cell may wait for outside a DataLoader: the library calls that show each wait, and its evidence.

The watchdog in the kernel and `nbguard inspect` outside it both know a wait by `recognise`.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from nbguard.model.children import Script, WorkerGroup
from nbguard.model.code import Frames
from nbguard.model.process import Process
from nbguard.model.progress import Hotspot


class WaitKind(enum.Enum):
    CONDITION = enum.auto()  # most waits between threads end in one
    THREAD = enum.auto()
    POOL_RESULT = enum.auto()
    POOL_SHUTDOWN = enum.auto()
    EXECUTOR = enum.auto()
    DATASETS_POOL = enum.auto()  # Hugging Face's `datasets` polls its pool
    JOBLIB_POOL = enum.auto()  # and so does joblib
    PROCESS = enum.auto()
    RANKS = enum.auto()
    CHANNEL = enum.auto()  # one of multiprocessing's queues, pipes or events
    COMMAND = enum.auto()
    COLAB_COMMAND = enum.auto()  # Colab shows a box that types into it
    BUILD_LOCK = enum.auto()  # torch's, while an extension is compiled
    FILE_LOCK = enum.auto()
    SOCKET_READ = enum.auto()
    SOCKET_WRITE = enum.auto()


class WaitCall(NamedTuple):
    """Functions of a library that wait for one kind of thing."""

    kind: WaitKind
    modules: tuple[str, ...]  # a package stands for all of its modules
    functions: tuple[str, ...]
    variable: str = "self"  # the local variable that holds the thing


_NETWORKING = ("socket", "socketserver", "ssl", "http", "httpx", "httpx2", "httpcore", "httpcore2", "urllib3")
_READS = ("readinto", "read", "recv", "recv_into", "do_handshake", "create_connection", "connect")
_FUTURE_WAITS = ("result", "exception", "wait", "as_completed", "shutdown")
_WAIT_CALLS = (
    WaitCall(WaitKind.CONDITION, ("threading",), ("wait",)),
    WaitCall(WaitKind.THREAD, ("threading",), ("join",)),
    WaitCall(WaitKind.POOL_RESULT, ("multiprocessing.pool",), ("wait", "next")),
    WaitCall(WaitKind.POOL_SHUTDOWN, ("multiprocessing.pool",), ("_terminate_pool", "join"), "inqueue"),
    WaitCall(WaitKind.EXECUTOR, ("concurrent.futures",), _FUTURE_WAITS),
    WaitCall(WaitKind.DATASETS_POOL, ("datasets.utils.py_utils",), ("iflatmap_unordered",)),
    WaitCall(WaitKind.JOBLIB_POOL, ("joblib.parallel",), ("_retrieve", "retrieve")),
    WaitCall(WaitKind.PROCESS, ("multiprocessing.process",), ("join",)),
    WaitCall(WaitKind.RANKS, ("torch.multiprocessing.spawn",), ("join",)),
    WaitCall(WaitKind.CHANNEL, ("multiprocessing.queues",), ("get", "join")),
    WaitCall(WaitKind.CHANNEL, ("multiprocessing.connection",), ("recv",)),
    WaitCall(WaitKind.CHANNEL, ("multiprocessing.synchronize",), ("wait",)),
    WaitCall(WaitKind.COMMAND, ("subprocess",), ("wait", "communicate")),
    WaitCall(WaitKind.COMMAND, ("IPython.utils._process_posix",), ("system",), "child"),
    WaitCall(WaitKind.COMMAND, ("IPython.utils._process_common",), ("process_handler",), "p"),
    WaitCall(WaitKind.COLAB_COMMAND, ("google.colab._system_commands",), ("_monitor_process",), "p"),
    WaitCall(WaitKind.BUILD_LOCK, ("torch.utils.file_baton",), ("wait",)),
    WaitCall(WaitKind.FILE_LOCK, ("filelock",), ("acquire",)),
    WaitCall(WaitKind.SOCKET_READ, _NETWORKING, _READS),
    WaitCall(WaitKind.SOCKET_WRITE, _NETWORKING, ("send", "sendall", "write")),
)


def recognise(module: str, function: str) -> WaitCall | None:
    """Return the wait that a thread is in while it runs this function, if it is a known one."""
    # The package `multiprocess` is a copy of `multiprocessing`, with the same modules.
    module = module.replace("multiprocess.", "multiprocessing.")
    for call in _WAIT_CALLS:
        if function in call.functions and any(_is_in(module, package) for package in call.modules):
            return call
    return None


def _is_in(module: str, package: str) -> bool:
    return module == package or module.startswith(f"{package}.")


@dataclass(frozen=True)
class Whereabouts:
    """Where the cell's thread is, and how long it has been there."""

    subject: Process  # the kernel with the cell's thread alone, and that thread's share of a core
    quiet_for: float  # seconds since the last batch, or since the start
    seconds: float = 0  # at the user's line, or in `loop`; 0 while it moves about
    loop: tuple[int, ...] = ()  # the few lines that it keeps coming back to
    hotspot: Hotspot = Hotspot()
    reading: bool = False


@dataclass(frozen=True)
class LastSeen:
    """What the watchdog saw at its last tick before the kernel died."""

    frames: Frames = ()
    rss: int = 0
    ago: float = 0


@dataclass(frozen=True)
class LockWait:
    """The cell is waiting for a lock file."""

    path: str
    seconds: float
    frames: Frames = ()
    # The file's existence is the lock. If not, the system holds a lock on it for a live process.
    by_existence: bool = True
    holder: Process | None = None  # None if nobody on this machine holds it
    holder_is: Literal["", "this-kernel", "a-kernel"] = ""
    shared_disk: bool = False  # another machine could hold it
    age: float = 0  # seconds since the file was made


@dataclass(frozen=True)
class SocketWait:
    """The cell is waiting on a network connection."""

    peer: str
    seconds: float  # with no byte either way
    frames: Frames = ()
    received: int | None = None
    connecting: bool = False
    has_limit: bool = False  # the wait has a timeout of its own


@dataclass(frozen=True)
class Waits:
    """Where the cell is, and each thing that it waits for."""

    STORED_AS: ClassVar = {"worker_groups": "crews"}

    where: Whereabouts | None = None
    lock: LockWait | None = None
    socket: SocketWait | None = None
    script: Script | None = None
    worker_groups: tuple[WorkerGroup, ...] = ()
