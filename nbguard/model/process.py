"""A process, alive or dead."""

from __future__ import annotations

from dataclasses import dataclass

from nbguard.model.code import Error, Frames, Thread


@dataclass(frozen=True)
class Process:
    pid: int
    name: str = ""
    stopped: bool = False
    cpu_percent: float = 0
    rss: int = 0
    still_for: float = 0  # seconds with no CPU use, no I/O and no change of line
    threads: tuple[Thread, ...] = ()  # gathered only during a long wait
    children: tuple[Process, ...] = ()
    expects_signal: bool = False  # an alarm is pending, or may be, or it has a handler for a wake-up call
    may_be_waking: bool = False  # a moment ago, something was running that could end its wait
    private: int = 0  # of a loader's worker: the bytes of `rss` that no other process has; 0 if not known

    @property
    def subject(self) -> Thread | None:
        """The thread whose wait matters: the cell's in a kernel, and the loading loop's in a worker."""
        return next((thread for thread in self.threads if thread.role == "subject"), None)


@dataclass(frozen=True)
class Release:
    """An installed package, as its own files describe it."""

    name: str  # as pip knows it
    version: str
    built_for: str = ""  # the version of torch, such as "2.1", if it says
    torch: str = ""  # the version of the torch that is installed with it


@dataclass(frozen=True)
class Death:
    """How a process ended."""

    exit_code: int | None  # a negative one is a signal, as in multiprocessing
    signal: str = ""  # the name of the signal, or of the Windows status
    frames: Frames = ()
    error: Error | None = None
    mid_message: bool = False  # it was writing a batch to the pipe
    importing: Release | None = None  # the package that it was loading
