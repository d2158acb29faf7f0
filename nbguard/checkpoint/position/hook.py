"""What rewritten code imports. That code may outlive its cell, or be sent to another process."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

EXHAUSTED = 0
BROKEN = -1  # any number above 0 is a `return`
NOTHING = contextlib.nullcontext()


class Passive:
    """With these, a rewritten loop does what it did before."""

    def loop(self, site: str) -> contextlib.AbstractContextManager[None]:
        return NOTHING

    def over(self, site: str, items: Iterable[Any]) -> Iterable[Any]:
        return items

    def turns(self, site: str) -> Iterable[bool]:
        """For a `while` loop. Each item says whether that turn runs whatever the condition gives."""
        return iter(bool, True)

    def ended(self, site: str) -> None:
        """The condition of a `while` loop is false."""

    def returning(self, number: int) -> None:
        """That `return` is about to leave the loops of its function."""

    def replayed_exit(self, site: str) -> int:
        """How the loop had ended in the saved run, if it has just been skipped."""
        return EXHAUSTED

    def no_copies(self) -> contextlib.AbstractContextManager[None]:
        return NOTHING


loops = Passive()
