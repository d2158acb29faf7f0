"""The processes that a cell starts, other than a DataLoader's."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Literal

from nbguard.model.agent import Phase
from nbguard.model.code import Frame, Frames
from nbguard.model.process import Death, Process

GroupKind = Literal["pool", "executor", "process"]


@dataclass(frozen=True)
class ChildWorker:
    """A pool's worker, or a `multiprocessing.Process`."""

    name: str
    process: Process
    phase: Phase = "unknown"  # "loading" while it has a task
    function: str = ""
    item: str = ""  # in words
    held_at_fork: tuple[str, ...] = ()
    death: Death | None = None
    signalled: bool = False  # by the cell, or by its pool
    awaited: bool = False  # the cell cannot go on without its very task
    earlier: bool = False  # it died before this cell began


@dataclass(frozen=True)
class WorkerGroup:
    """The workers of one pool, or the Processes that the user's code has started."""

    STORED_AS: ClassVar = {"workers": "helpers"}

    kind: GroupKind
    start_method: str = ""
    workers: tuple[ChildWorker, ...] = ()  # the dead, and those whose work the cell waits for
    awaited: Frames = ()  # where the cell waits for it, if it does
    awaited_for: float = 0
    endless: bool = False  # nothing but an answer ends that wait
    has_limit: bool = False  # the wait has a timeout of its own
    only_job: bool = False  # all of the pool's tasks are for that wait
    quiet: bool = False  # no task is under way or on its way
    for_a_message: bool = False  # the wait is on a queue or a pipe, to which any Process may write
    failed_starts: int = 0  # of workers, while none has ever been ready
    size: int = 0


@dataclass(frozen=True)
class Script:
    """A command that the cell waits for."""

    command: str
    processes: tuple[Process, ...]  # its own, and its descendants
    frames: Frames = ()  # of the cell
    keyboard: int = 0  # the pid of the one that reads a terminal
    prompt: str = ""
    seconds: float = 0  # of this wait
    can_be_answered: bool = False  # from the notebook
    own_terminal: bool = False  # as with `!`, where nothing can reach it once the cell has ended
    has_limit: bool = False  # the wait has a timeout of its own


@dataclass(frozen=True)
class DeadChild:
    command: str
    pid: int
    death: Death
    site: Frame | None = None  # the line that started it
    last_words: tuple[str, ...] = ()
    oom_kills: int | None = None  # in its lifetime; None where the system does not count them
