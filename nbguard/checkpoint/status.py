"""What the card says of one cell's checkpoints. The watchdog reads it while other threads write it."""

from __future__ import annotations

import enum
import time
from dataclasses import replace
from typing import Any

from nbguard.model.checkpoint import Checkpoint

_MOST_LISTED = 4


class Note(enum.Enum):
    """The subject of a note on the card. There is at most one note on each."""

    START = enum.auto()  # where the run starts from, and why
    NOTHING_SAVED = enum.auto()
    RESTORED = enum.auto()  # finished trainings were not repeated
    CHANGES = enum.auto()  # what differs from the saved run
    KEPT = enum.auto()  # random data was replaced by the saved run's
    EPOCH = enum.auto()  # the epoch begins again
    CHECK = enum.auto()  # the result of the loss check
    WRITE = enum.auto()  # a checkpoint was not written
    SIGTERM = enum.auto()  # a checkpoint was taken for that signal
    DAMAGE = enum.auto()  # a checkpoint is damaged
    UNREADABLE = enum.auto()  # a run's index cannot be read
    CLUTTER = enum.auto()  # other runs take much disk space


class Caveat(enum.Enum):
    """A reason why a resumed run may not be exact. The card has at most one text for each."""

    UNKEPT = enum.auto()  # objects that cannot be saved
    MISSING = enum.auto()  # objects that could not be restored
    WORKERS = enum.auto()  # persistent workers
    STREAM = enum.auto()  # an iterable dataset
    DRAWS = enum.auto()  # an iterator that keeps drawing random numbers
    POSITION = enum.auto()  # the place in the loop is not known
    THREAD = enum.auto()  # the training runs in another thread
    TRAINER = enum.auto()  # the limits of a trainer's own checkpoints
    FORMAT = enum.auto()  # the checkpoint is in format 1


def listed(items: list[str], separator: str = "; ") -> str:
    """Join the first few items, and say how many more there are."""
    text = separator.join(items[:_MOST_LISTED])
    if len(items) > _MOST_LISTED:
        text += f"{separator}and {len(items) - _MOST_LISTED:,} more"
    return text


class Status:
    def __init__(self, resume_from: str = "", folder_flag: str = "") -> None:
        self._folder_flag = folder_flag
        self._notes: dict[Note, str] = {Note.START: ""}  # so that this one is shown first
        self._caveats: dict[Caveat, str] = {}
        self._fields: dict[str, Any] = {}  # of `Checkpoint`
        self.offer(resume_from)

    def offer(self, resume_from: str) -> None:
        """Set the flags that the report of a crash suggests for resuming."""
        flag = f"--resume-from {resume_from}" if resume_from else "--resume"
        self.set(flags=flag + self._folder_flag)

    def set(self, **fields: Any) -> None:
        self._fields.update(fields)

    def note(self, subject: Note, text: str) -> None:
        """Replace the note on that subject. An empty text removes it."""
        self._notes[subject] = text

    def caveat(self, subject: Caveat, text: str) -> None:
        self._caveats[subject] = text

    def only(self, text: str) -> None:
        """Replace all notes and caveats by this one note."""
        self._notes = {Note.START: text}
        self._caveats = {}

    def read(self) -> Checkpoint:
        """Return the status now. Each dictionary is copied first, since another thread may be changing it."""
        facts = Checkpoint(**dict(self._fields))
        caveats = tuple(dict(self._caveats).values())
        notes = tuple(filter(None, dict(self._notes).values()))
        age = round(time.time() - facts.at, 1) if facts.at else 0
        return replace(facts, age=age, notes=notes + caveats, caveats=caveats)
