"""What the card says of a run's checkpoints."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class LossMismatch:
    """A resumed run has repeated a step, and its loss is not the one that was recorded."""

    step: int
    recorded: str
    now: str
    reasons: tuple[str, ...] = ()  # what is known to differ
    retry: str = ""  # the flag that goes on from the same copy again


@dataclass(frozen=True)
class Checkpoint:
    folder: str = ""
    flags: str = "--resume"  # that go on from it
    at: float = 0  # Unix time of the last copy, or 0 before the first
    age: float = 0
    place: str = ""  # of that copy, in words
    work: float = 0  # the seconds of training that it holds
    notes: tuple[str, ...] = ()  # how this run began, and what is not kept
    no_room: str = ""  # why the latest copy could not be written, if the disk is full
    run: str = ""  # its name
    step: int = 0  # the calls of backward() that the last copy holds
    resumed_at: int | None = None  # the step that this run went on from
    caveats: tuple[str, ...] = ()  # those of the notes that say why a resume may not be exact
    mismatch: LossMismatch | None = None


@dataclass(frozen=True)
class RunSummary:
    name: str
    notebook: str
    cell: str
    place: str = ""
    age: float = 0
    size: int = 0
    state: str = ""  # running, unfinished, finished or unreadable
