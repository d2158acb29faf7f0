"""What every hook has: a target, a purpose, a time when it is on, and a way to be applied."""

from __future__ import annotations

import abc
import enum
from collections.abc import Callable
from typing import Generic, NamedTuple, ParamSpec

Arguments = ParamSpec("Arguments")


class When(enum.Enum):
    LOADED = "While nbguard is loaded"
    ANY_CELL = "While any cell runs"
    GUARDED = "While a guard runs"
    CHECKPOINTING = "While a guard keeps checkpoints"
    IN_A_CHILD = "In a worker or another child process"
    IN_A_SEARCH = "In the process of a scan, or of a search for a bad sample"


def _nothing() -> None:
    """Some changes cannot be undone, and last as long as their object or their process."""


class Change(NamedTuple):
    """An interrupt can come at any point, so `undo` is safe whether or not `apply` has run, and run twice.

    `undo` also leaves alone whatever somebody else has put in the target's place since.
    """

    apply: Callable[[], object]
    undo: Callable[[], object] = _nothing


class Hook(abc.ABC, Generic[Arguments]):
    def __init__(self, target: str, when: When, purpose: str) -> None:
        """`target` and `purpose` are Markdown, for the manual."""
        self.target = target
        self.when = when
        self.purpose = purpose

    @abc.abstractmethod
    def change(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Change:
        """Prepare the change, and make none yet."""
