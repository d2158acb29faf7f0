"""What the card says of one cell's checkpoints. The watchdog reads it while other threads write it."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import Any

from nbguard.model.checkpoint import Checkpoint

_MOST_LISTED = 4


def listed(items: list[str], separator: str = "; ") -> str:
    text = separator.join(items[:_MOST_LISTED])
    return f"{text}{separator}and {len(items) - _MOST_LISTED:,} more" if len(items) > _MOST_LISTED else text


class Status:
    def __init__(self, resume_from: str = "", folder_flag: str = "") -> None:
        self._folder_flag = folder_flag
        self._notes: dict[str, str] = {"start": ""}  # by their subject
        self._caveats: dict[str, str] = {}
        self._fields: dict[str, Any] = {}
        self.offer(resume_from)

    def offer(self, resume_from: str) -> None:
        """Set the flags that a death's report gives for going on."""
        self.set(flags=(f"--resume-from {resume_from}" if resume_from else "--resume") + self._folder_flag)

    def set(self, **fields: Any) -> None:
        self._fields.update(fields)

    def note(self, subject: str, text: str) -> None:
        """It replaces any earlier one on that subject. An empty text removes it."""
        self._notes[subject] = text

    def caveat(self, subject: str, text: str) -> None:
        self._caveats[subject] = text

    def only(self, text: str) -> None:
        self._notes = {"start": text}
        self._caveats = {}

    def read(self) -> Checkpoint:
        facts = Checkpoint(**dict(self._fields))
        caveats = tuple(dict(self._caveats).values())
        notes = tuple(filter(None, dict(self._notes).values()))
        age = round(time.time() - facts.at, 1) if facts.at else 0
        return replace(facts, age=age, notes=notes + caveats, caveats=caveats)
