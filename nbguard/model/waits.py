"""Where the cell is, and what it waits for outside a DataLoader."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from nbguard.model.code import Frames
from nbguard.model.process import Process


@dataclass(frozen=True)
class Whereabouts:
    subject: Process  # with the cell's thread alone, and that thread's share of a core
    quiet_for: float  # since the last batch, or the start
    seconds: float = 0  # at the user's line, or in `loop`; 0 while it moves about
    loop: tuple[int, ...] = ()  # the few lines that it keeps coming back to
    reading: bool = False


@dataclass(frozen=True)
class LastSeen:
    """From the watchdog's last tick before a death."""

    frames: Frames = ()
    rss: int = 0
    ago: float = 0


@dataclass(frozen=True)
class LockWait:
    path: str
    seconds: float
    frames: Frames = ()
    by_existence: bool = True  # the file is the lock. Else the system holds one on it, for a live process
    holder: Process | None = None  # with none, nobody on this machine holds it
    holder_is: Literal["", "this-kernel", "a-kernel"] = ""
    shared_disk: bool = False  # another machine could hold it
    age: float = 0  # of the file


@dataclass(frozen=True)
class SocketWait:
    peer: str
    seconds: float  # with no byte either way
    frames: Frames = ()
    received: int | None = None
    connecting: bool = False
    has_limit: bool = False  # it ends by itself
