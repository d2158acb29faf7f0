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
    still_for: float = 0  # with no CPU, no I/O and no change of line
    threads: tuple[Thread, ...] = ()  # gathered only during a long wait
    children: tuple[Process, ...] = ()
    expects_signal: bool = False  # an alarm is pending, or may be, or it has a handler for a wake-up call
    may_be_waking: bool = False  # a moment ago, something was running that could end its wait

    @property
    def subject(self) -> Thread | None:
        return next((thread for thread in self.threads if thread.role == "subject"), None)


@dataclass(frozen=True)
class Death:
    exit_code: int | None  # a negative one is a signal, as in multiprocessing
    signal: str = ""  # its name, or a Windows status's
    frames: Frames = ()
    error: Error | None = None
    mid_message: bool = False  # it was writing a batch to the pipe
