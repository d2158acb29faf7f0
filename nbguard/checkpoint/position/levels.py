"""One running loop, and one as a copy has it.

A resumed cell runs again from its top, so the code between the start of a turn and an inner loop runs twice.
A *mark* is the small state at one moment: counters, orders and random states, but no weights. With a mark of
the start of each turn and of the start of each loop, that code takes the same course as it did before.
"""

from __future__ import annotations

import collections
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from nbguard.checkpoint.position.hook import BROKEN
from nbguard.checkpoint.position.sites import Site
from nbguard.checkpoint.state.nodes import Graph

if TYPE_CHECKING:
    from nbguard.checkpoint.position.iterators import Draws, Parts


@dataclass
class Ending:
    """Of an inner loop that is over, so that it can be skipped."""

    exit: int
    mark: Graph


@dataclass
class Position:
    """A loop, as a copy has it."""

    site: str = ""  # its key. Format 1 has none
    occurrence: int = 0  # of its site in one turn of the loop around it. In format 1, of any site
    count: int = 0  # the turns that are complete
    total: int | None = None
    exit: int | None = None  # set once it is over
    entry: Graph | None = None  # the mark from before its iterable was made
    turn: Graph | None = None  # the mark from the start of this turn
    endings: dict[str, Ending] = field(default_factory=dict)  # in this turn, by site and occurrence
    draws: dict[int, dict[str, Any]] = field(default_factory=dict)


class Level:
    """A loop that is running."""

    def __init__(self, site: Site, text: str, frame: int, occurrence: int, began: float) -> None:
        self.site = site
        self.text = text
        self.frame = frame  # the id of the frame that it runs in
        self.occurrence = occurrence
        self.began = began
        self.begun: collections.Counter[str] = collections.Counter()  # inner loops in this turn, by site
        self.count = 0
        self.total: int | None = None
        self.exit = BROKEN
        self.is_watched = False  # a copy may be taken in it
        self.saved: Position | None = None  # where it is to go back to
        self.skip_to: Ending | None = None
        self.entry: Graph | None = None
        self.turn: Graph | None = None
        self.endings: dict[str, Ending] = {}
        self.parts: Parts | None = None
        self.draws: Draws | None = None

    @property
    def name(self) -> str:
        return f"{self.site.key}, {self.occurrence}"

    def position(self, is_innermost: bool, is_over: bool) -> Position:
        return Position(
            site=self.site.key,
            occurrence=self.occurrence,
            count=self.count,
            total=self.total,
            exit=self.exit if is_over else None,
            entry=self.entry,
            turn=None if is_innermost else self.turn,
            endings={} if is_innermost else dict(self.endings),
            draws=dict(self.draws.log) if self.draws else {},
        )


def place_in_words(path: list[Level], step: int) -> str:
    """Such as "step 350 (epoch 2, batch 5)"."""
    parts = []
    for level in path:
        is_innermost = level is path[-1]
        word = _word_for(level, path)
        if not word:
            continue
        if not is_innermost:
            parts.append(f"{word} {level.count + 1:,}")
        elif word == "batch":
            parts.append(f"batch {level.count:,}" if level.count else "before its first batch")
        elif level.count:
            parts.append(f"end of {word} {level.count:,}")
    return f"step {step:,} ({', '.join(parts)})" if parts else f"step {step:,}"


def _word_for(level: Level, path: list[Level]) -> str:
    target = level.site.target.lower()
    if level.parts and level.parts.has_loader:
        return "batch"
    for word in ("epoch", "episode", "fold", "trial"):
        if word in target:
            return word
    if level is path[-1] and not level.begun:
        return "batch" if len(path) > 1 else ""
    has_a_named_epoch = any("epoch" in each.site.target.lower() for each in path)
    return "epoch" if level is path[0] and len(path) > 1 and not has_a_named_epoch else ""
