"""The position in the training's loops, and the way back to one. Rewritten code calls `Loops`."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from nbguard.checkpoint.hook import Passive


@dataclass
class Level:
    """One running loop."""

    ordinal: int  # among those that began in one turn of the loop around it
    entry: Any  # the random state before its iterable was made
    count: int = 0  # the turns that are complete
    inner: int = 0  # the loops that have begun in this turn
    skipped: bool = False
    broken: bool = False  # it was left before its end


class Listener(Protocol):
    def random_state(self, anew: bool) -> Any: ...

    def set_random_state(self, state: Any) -> None: ...

    def at_boundary(self) -> None:
        """Between two turns of the innermost loop."""

    def on_fetch_error(self, state: Any) -> None:
        """The loop's iterable has raised. `state` is the random state from before it was asked."""

    def on_leaving(self, last: Level) -> None:
        """The outermost loop is over."""

    def restore(self, arrived: bool) -> None: ...

    def lose_the_way(self, why: str) -> None: ...


class Loops:
    turns = staticmethod(Passive.turns)

    def __init__(self, listener: Listener, way_back: list[Level]) -> None:
        self._listener, self._thread = listener, threading.get_ident()
        self.way_back, self.path = way_back, list[Level]()
        self.used = self.turned = self.fetching = False
        self.open = True
        self._root = Level(0, None)
        self._last: Level | None = None  # the outermost loop, just after it has ended

    def enter(self) -> Level | None:
        if not self.open or self.fetching or threading.get_ident() != self._thread:
            return None
        outer, depth, self.used = self.path[-1] if self.path else self._root, len(self.path), True
        ordinal, outer.inner = outer.inner, outer.inner + 1
        if not self.way_back:
            return Level(ordinal, self._listener.random_state(anew=True))
        wanted = self.way_back[depth]
        if ordinal < wanted.ordinal:
            self._listener.restore(arrived=False)
            return Level(ordinal, None, skipped=True)
        if depth:  # what makes an inner loop's iterable, such as a permutation, may be among the variables
            self._listener.restore(arrived=False)
        self._listener.set_random_state(wanted.entry)
        return Level(ordinal, wanted.entry)

    def loop(self, level: Level | None, items: Iterable[Any]) -> Iterable[Any]:
        return items if level is None else () if level.skipped else self._turns(level, iter(items))

    def _turns(self, level: Level, items: Iterator[Any]) -> Iterator[Any]:
        __tracebackhide__ = True
        self.path.append(level)
        level.broken, on_the_way = True, bool(self.way_back)
        try:
            if on_the_way and not self._catch_up(level, items):
                return
            while True:
                if self.open and not on_the_way:
                    self._listener.at_boundary()
                before, self.fetching = self.open and self._listener.random_state(anew=False), True
                try:
                    item = [next(items)]
                except StopIteration:
                    level.broken = False
                    return
                except BaseException:
                    if self.open and not self.way_back:
                        self._listener.on_fetch_error(before)
                    raise
                finally:
                    self.fetching = False
                level.inner, on_the_way = 0, False
                yield item.pop()  # so that this frame does not keep the batch alive
                level.count, self.turned = level.count + 1, True
                if self.way_back and self.open:
                    self._listener.lose_the_way("the loop that it was in did not begin again")
        finally:
            self.path = [each for each in self.path if each is not level]
            self._last = None if self.path else level

    def _catch_up(self, level: Level, items: Iterator[Any]) -> bool:
        """Take the items of the turns that are done. Gives whether the loop is to go on."""
        __tracebackhide__ = True
        wanted, arrived = self.way_back[len(self.path) - 1], len(self.path) == len(self.way_back)
        for level.count in range(1, wanted.count * (not wanted.broken) + 1):
            if next(items, self) is self:
                self._listener.lose_the_way(
                    f"a loop has {level.count - 1:,} turns, and had done {wanted.count:,}"
                )
        level.count = wanted.count
        self._listener.restore(arrived)
        self.way_back = [] if arrived else self.way_back
        return not (arrived and wanted.broken)

    def left(self, still_open: int) -> None:
        """After a loop, or before a `return` from inside so many."""
        if self.open and threading.get_ident() == self._thread and len(self.path) == still_open:
            last, self._last = self.path[0] if self.path else self._last, None
            if last and not self.way_back:
                self._listener.on_leaving(last)
