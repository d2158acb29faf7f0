"""How an attempt at the notebook has ended, and what the command then exits with."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from nbguard.model.report import Report


class ExitCode(enum.IntEnum):
    FINISHED = 0
    FAILED = 1
    BAD_USAGE = 2  # as argparse has it
    OUT_OF_TIME = 3
    INTERRUPTED = 130  # as a shell reports SIGINT
    TERMINATED = 143  # and SIGTERM


class BadUsage(Exception):
    """The notebook cannot be run as it was asked for. The message says why."""


@dataclass(frozen=True)
class Outcome:
    code: ExitCode  # if no other attempt follows
    words: str = ""  # what happened, in a sentence
    cell: int = -1  # the index of the cell that was running, or -1 before the first
    may_retry: bool = False  # it was a death, or a hang that --timeout has ended
    report: Report | None = None  # the card that says why
