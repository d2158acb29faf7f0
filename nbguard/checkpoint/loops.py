"""Follow the running loops of one cell: take checkpoints between their turns, and skip ahead on a resume.

Rewritten code calls the public methods of `Loops`, which `hook.Passive` describes. A *turn* is one iteration,
a *site* one loop in the source, and a *stage* an outermost loop that trains. A *mark* is a snapshot of the
small state, without weights. The *way back* lists the saved positions of the loops that a resumed cell must
still reach, and is empty at all other times.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from threading import get_ident
from time import monotonic
from types import TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple

from nbguard.checkpoint.context import Context
from nbguard.checkpoint.position import hook
from nbguard.checkpoint.position.levels import Ending, Level
from nbguard.checkpoint.position.sites import Site, site_of
from nbguard.checkpoint.state.nodes import Graph

if TYPE_CHECKING:
    from nbguard.checkpoint.stage import Stage

_FREE_MARKS = 3  # a loop is marked so many times before its duration decides
_REMEMBERED = 4  # durations that are kept for each loop
_LONG_TURN_S = 10.0  # a stop can wait for the end of a shorter turn
_END: Any = object()  # stands for the next item of an iterator that has none


class _Skipped(NamedTuple):
    """A loop that was just skipped on the way back, and how it had ended in the saved run."""

    frame: int  # the id of its frame
    site: str
    exit: int


_NONE_SKIPPED = _Skipped(frame=0, site="", exit=hook.EXHAUSTED)


class _Durations:
    """The latest durations of each loop, or of its turns.

    A loop that is soon over needs no marks, since the loop around it will soon allow a checkpoint.
    """

    def __init__(self) -> None:
        self._recent: dict[str, collections.deque[float]] = collections.defaultdict(
            lambda: collections.deque(maxlen=_REMEMBERED)
        )

    def add(self, key: str, seconds: float) -> None:
        self._recent[key].append(seconds)

    def may_last(self, key: str, seconds: float) -> bool:
        recent = self._recent[key]
        return len(recent) < _FREE_MARKS or max(recent) >= seconds


class _Entered(contextlib.AbstractContextManager[None]):
    """Closes a loop however it is left."""

    def __init__(self, loops: Loops, level: Level) -> None:
        self._loops = loops
        self._level = level

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        __tracebackhide__ = True
        self._loops.close(self._level, failed=kind is not None)


class Loops(hook.Passive):
    def __init__(self, context: Context, begin_stage: Callable[[Site, int], Stage | None]) -> None:
        self._context = context
        self._begin_stage = begin_stage
        self._thread = get_ident()
        self._begun: collections.Counter[str] = collections.Counter()  # outermost loops, by site
        self._loop_durations = _Durations()
        self._turn_durations = _Durations()
        self._nesting: set[str] = set()  # sites in which another loop has run
        self._skipped = _NONE_SKIPPED
        self._blocks = 0  # running statements during which no checkpoint may be taken
        self.path: list[Level] = []  # the running loops, outermost first
        self.stage: Stage | None = None
        self.is_fetching = False  # an iterable is being made, or asked for an item

    @property
    def is_in_a_step(self) -> bool:
        if not (self._context.is_open and self.stage and self.path) or self.is_fetching:
            return False
        return not self.stage.way_back

    def count_outermost(self, key: str) -> int:
        """Count a trainer's call as an outermost loop. Return how often it has begun before."""
        self._begun[key] += 1
        return self._begun[key] - 1

    def _level_of(self, text: str, frame: int) -> Level | None:
        """Return the innermost running loop, if it is the one with this site and frame."""
        if self.path:
            level = self.path[-1]
            if level.frame == frame and level.text == text:
                return level
        return None

    def loop(self, site: str) -> contextlib.AbstractContextManager[None]:
        __tracebackhide__ = True
        is_ours = self._context.is_open and not self.is_fetching and get_ident() == self._thread
        if not is_ours or "torch" not in sys.modules:
            return hook.NOTHING
        facts = site_of(site)
        begun = self.path[-1].begun if self.path else self._begun
        frame = id(sys._getframe(1))
        level = Level(facts, text=site, frame=frame, occurrence=begun[facts.key], began=monotonic())
        ordinal = begun.total()
        begun[facts.key] += 1
        self._skipped = _NONE_SKIPPED
        if not self.path:
            self.stage = self._begin_stage(facts, level.occurrence)
        if self.stage:
            self._prepare(self.stage, level, ordinal)
        self.path.append(level)
        self.is_fetching = True
        return _Entered(self, level)

    def _prepare(self, stage: Stage, level: Level, ordinal: int) -> None:
        """Decide whether a loop that begins is skipped, resumed, watched or left alone.

        `ordinal` counts the loops of any site that have begun before it, in this turn of the loop around it.
        """
        __tracebackhide__ = True
        outer = self.path[-1] if self.path else None
        if outer:
            self._nesting.add(outer.site.key)
            if not outer.is_watched:
                return
        if stage.way_back:
            saved = stage.way_back[len(self.path)]
            # Format 1 has no sites, so there a loop is known by its ordinal.
            here = (level.site.key, level.occurrence) if saved.site else ("", ordinal)
            if not outer or (saved.site, saved.occurrence) == here:
                level.saved = saved
                if saved.exit is None:
                    stage.resumption.restore_entry(saved, is_outermost=not outer)
            elif saved.site:
                level.skip_to = stage.way_back[len(self.path) - 1].endings.get(level.name)
                return
            else:
                level.skip_to = Ending(hook.EXHAUSTED, Graph())
                return
        elif outer:
            is_worth_marks = self._loop_durations.may_last(level.site.key, stage.shortest_marked_s)
            if outer.turn is None or self._blocks or not is_worth_marks:
                return
        level.entry = stage.mark()
        level.is_watched = True

    def over(self, site: str, items: Iterable[Any]) -> Iterable[Any]:
        __tracebackhide__ = True
        level = self._level_of(site, id(sys._getframe(1)))
        if level is None:
            return items
        return self._iterate(level, items)

    def turns(self, site: str) -> Iterable[bool]:
        __tracebackhide__ = True
        level = self._level_of(site, id(sys._getframe(1)))
        if level is None:
            return super().turns(site)
        items = iter(self._is_on_the_way, None) if level.is_watched else super().turns(site)
        return self._iterate(level, items, is_a_while=True)

    def _is_on_the_way(self) -> bool:
        return bool(self.stage and self.stage.way_back)

    def _iterate(self, level: Level, items: Iterable[Any], is_a_while: bool = False) -> Iterable[Any]:
        """Return what the loop iterates over: nothing if it is skipped, a wrapper if it is watched."""
        __tracebackhide__ = True
        stage = self.stage
        try:
            if stage and level.skip_to:
                stage.resumption.restore_ending(level.skip_to)
                return self._skip(level, level.skip_to.exit)
            if stage and level.saved and level.saved.exit is not None:
                stage.arrive()
                return self._skip(level, level.saved.exit)
            if not (stage and level.is_watched):
                return items
            if type(items) in (range, list, tuple):
                level.total = len(items)  # type: ignore[arg-type]
            elif not is_a_while:
                level.draws = stage.new_draws()
            return self._turns(stage, level, iter(items))
        finally:
            self.is_fetching = False

    def _skip(self, level: Level, exit: int) -> Iterable[Any]:
        level.exit = exit
        self.close(level)
        self._skipped = _Skipped(level.frame, level.text, exit)
        return ()

    def _fetch(self, stage: Stage, level: Level, items: Iterator[Any]) -> Any:
        """Return the next item or `_END`, and note which random numbers that draws."""
        __tracebackhide__ = True
        draws = level.draws
        self.is_fetching = True
        try:
            if draws is None:
                return next(items, _END)
            draws.before_fetch()
            item = next(items, _END)
            if level.parts is None:
                stage.look_into(level, items)
            draws.after_fetch(level.count)
            return item
        except BaseException:
            if self._context.is_open and not stage.way_back:
                stage.copy_before_failed_fetch(self.path)
            raise
        finally:
            self.is_fetching = False

    def _turns(self, stage: Stage, level: Level, items: Iterator[Any]) -> Iterator[Any]:
        """Yield the loop's items, and take a checkpoint between two of them when one is due."""
        __tracebackhide__ = True
        if level.saved:
            items = self._catch_up(stage, level, items)
        while True:
            now = monotonic()
            if level.count == level.total and self._time_may_end_after(level):
                self._context.writer.due_at = 0
            if now >= stage.due_at and self._context.is_open and not stage.way_back:
                stage.at_boundary(self.path)
            if level.site.nests:
                self._begin_turn(stage, level)
            box = [self._fetch(stage, level, items)]
            if box[0] is _END:
                level.exit = hook.EXHAUSTED
                del items  # so that a loader's workers end when they would have
                self.close(level)
                return
            yield box.pop()  # so that this frame does not keep the batch alive
            level.count += 1
            if level.site.nests:
                self._turn_durations.add(level.site.key, monotonic() - now)
            if stage.way_back and self._context.is_open:
                stage.resumption.lose_the_way("the inner loop that it was in did not begin again")

    def _time_may_end_after(self, level: Level) -> bool:
        """Whether the time limit may end in a long evaluation after this inner loop, which allows no copy."""
        left = self._context.halt_at - monotonic()
        if left == math.inf or level is self.path[0]:
            return False
        return self._turn_durations.may_last(self.path[0].site.key, max(left, _LONG_TURN_S))

    def _begin_turn(self, stage: Stage, level: Level) -> None:
        """Forget the last turn's inner loops, and make a mark if an inner loop of this turn may need it."""
        level.begun.clear()
        level.endings = {}
        key = level.site.key
        shortest = stage.shortest_marked_s if key in self._nesting else float("inf")
        is_wanted = stage.way_back or self._turn_durations.may_last(key, shortest)
        level.turn = stage.mark() if is_wanted and self._context.is_open else None

    def _catch_up(self, stage: Stage, level: Level, items: Iterator[Any]) -> Iterator[Any]:
        """Take the items of the turns that are done, without running them. Return the items that are left."""
        __tracebackhide__ = True
        saved = level.saved
        assert saved is not None
        is_innermost = saved is stage.way_back[-1]
        while level.count < saved.count:
            if level.draws:
                level.draws.apply(saved.draws.get(level.count, {}))
            item = self._fetch(stage, level, items)
            if item is _END:
                stage.resumption.note_fewer_turns(level.count, saved.count)
                break
            if is_innermost and not level.count and stage.resumption.begins_epoch_again(level.total, saved):
                items = itertools.chain([item], items)
                break
            level.count += 1
            del item
        if is_innermost:
            stage.arrive()
        else:
            stage.resumption.restore_turn(saved)
        level.saved = None
        return items

    def close(self, level: Level, failed: bool = False) -> None:
        """Note that a loop has ended, with any loops inside it. A second call does nothing."""
        __tracebackhide__ = True
        if level not in self.path:
            return
        self.is_fetching = False
        del self.path[self.path.index(level) :]
        stage = self.stage
        if not level.skip_to:
            self._loop_durations.add(level.site.key, monotonic() - level.began)
        if not self.path:
            self.stage = None
        if stage is None or not self._context.is_open:
            return
        if not self.path:
            stage.end(level, failed)
        elif level.is_watched and stage.way_back and not failed:
            stage.resumption.lose_the_way("the inner loop that it was in did not begin again")
        elif (level.is_watched or level.skip_to) and not failed:
            mark = stage.mark(with_logs=True)
            if mark:
                self.path[-1].endings[level.name] = Ending(level.exit, mark)

    def ended(self, site: str) -> None:
        __tracebackhide__ = True
        if level := self._level_of(site, id(sys._getframe(1))):
            level.exit = hook.EXHAUSTED

    def returning(self, number: int) -> None:
        """Close the loops of the calling function.

        That happens before the returned value is computed, since a resumed run computes it again.
        """
        __tracebackhide__ = True
        frame = id(sys._getframe(1))
        while self.path and self.path[-1].frame == frame:
            self.path[-1].exit = number
            self.close(self.path[-1])

    def replayed_exit(self, site: str) -> int:
        skipped = self._skipped
        if skipped.frame == id(sys._getframe(1)) and skipped.site == site:
            return skipped.exit
        return hook.EXHAUSTED

    @contextlib.contextmanager
    def no_copies(self) -> Iterator[None]:
        if not self.path or get_ident() != self._thread:
            yield
            return
        self._blocks += 1
        try:
            yield
        finally:
            self._blocks -= 1
