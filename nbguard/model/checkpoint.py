"""What the card says of a run's checkpoints."""

from __future__ import annotations

from dataclasses import dataclass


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
