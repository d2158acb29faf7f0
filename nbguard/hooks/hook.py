"""The base class of hooks. A *hook* is one declared change to something that is not nbguard's own."""

from __future__ import annotations

import abc
import enum
from collections.abc import Callable
from typing import Generic, NamedTuple, ParamSpec

Arguments = ParamSpec("Arguments")


class When(enum.Enum):
    """When a hook is on. Each value is a heading in the manual."""

    LOADED = "While nbguard is loaded"
    ANY_CELL = "While any cell runs"
    GUARDED = "While a guard runs"
    CHECKPOINTING = "While a guard keeps checkpoints"
    IN_A_CHILD = "In a worker or another child process"
    IN_THE_RUNNER = "In the process of `nbguard run`"
    IN_A_SEARCH = "In the process of a scan, or of a search for a bad sample"


def _nothing() -> None:
    """Undo nothing. Some changes last as long as their object or their process."""


class Change(NamedTuple):
    """The two functions that make a change and take it back.

    An interrupt can come at any point, so `undo` is safe whether or not `apply` has run, and when run
    twice. It also leaves alone whatever somebody else has put in the target's place since.
    """

    apply: Callable[[], object]
    undo: Callable[[], object] = _nothing


class Hook(abc.ABC, Generic[Arguments]):
    def __init__(self, target: str, when: When, purpose: str) -> None:
        """Declare a hook. `target` and `purpose` are Markdown, for the manual."""
        self.target = target
        self.when = when
        self.purpose = purpose

    @abc.abstractmethod
    def change(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Change:
        """Prepare the change, and make none yet."""
