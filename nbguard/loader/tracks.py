"""Find the track (record of progress) of each iterator. A loader keeps one track from epoch to epoch.

There may be thousands, so nothing that the looping thread calls goes through them all, and the
watchdog is shown only the few that were used last, and those that have workers or a waiting thread.
"""

from __future__ import annotations

import collections
import dis
import inspect
import itertools
import sys
import traceback
import weakref
from collections.abc import Iterable
from types import FrameType, GeneratorType
from typing import Any

from nbguard.agent.facts import frames_from
from nbguard.hooks import registry
from nbguard.hooks.installer import install_for_good
from nbguard.loader import pool as pools
from nbguard.loader.pool import Pool
from nbguard.loader.recent import Recent
from nbguard.loader.track import NO_TRACK, Track
from nbguard.model.code import Frames

# Instructions that can drop an iterator, but never raise.
_ONLY_DROP = ("POP_TOP", "STORE_FAST", "STORE_NAME", "STORE_GLOBAL", "RETURN_VALUE")
_MOST_RECENT = 12
_MOST_SITES = 256


class Tracks:
    def __init__(self) -> None:
        self.by_iterator: weakref.WeakKeyDictionary[Any, Track] = weakref.WeakKeyDictionary()
        self._by_loader: dict[int, Track] = {}  # by its id, while it lives
        self._by_site: dict[Frames, Track] = {}  # by the stack that iterates it
        self._recent = collections.OrderedDict[int, Track]()  # by key, the one used last at the end
        self._busy: dict[int, Track] = {}  # no longer recent, but still to be watched
        self._keys = itertools.count(1)
        self._failed: list[Track] = []  # an exception has left their loops since an epoch last began
        self._older_generators: weakref.WeakSet[Any] = weakref.WeakSet()

    def note_older(self, values: Iterable[object]) -> None:
        """Note the generators among the values that exist before the guard, such as `cycle(loader)`.

        Running the cell again does not make them again, nor an iterator that one of them holds.
        """
        self._older_generators.update(value for value in values if type(value) is GeneratorType)

    @property
    def all(self) -> list[Track]:
        """Return the tracks that the watchdog is to look at."""
        for track in list(self._busy.values()):
            if not track.busy:
                self._busy.pop(track.key, None)
        return list({**self._busy, **self._recent}.values())

    def bring_forward(self, track: Track) -> None:
        """Mark a track as the one that was used last."""
        recent = self._recent
        recent[track.key] = track
        recent.move_to_end(track.key)
        if len(recent) > _MOST_RECENT:
            _, oldest = recent.popitem(last=False)
            if oldest.busy:
                self._busy[oldest.key] = oldest
            else:  # nobody reads them now, and thousands of kept lists would set off the garbage collector
                oldest.recent.asked.clear()

    def begin_epoch(self, loader: Any, iterator: Any) -> Track:
        """Return the track for an epoch that begins. The frame three calls up is the one that iterates."""
        track = self.by_iterator.get(iterator)
        key = id(loader)
        spare = _is_a_new_bars(sys._getframe(3))
        if track is None and spare:
            track = Track(next(self._keys), frames_from(sys._getframe(3)))
        else:
            if track is None:
                track = self._free_track_of(loader)
            if track is None:
                track = self._at(frames_from(sys._getframe(3)))
            self._by_loader[key] = track
        if track.spare and not track.batch:  # persistent workers' one iterator begins twice
            track.epoch -= 1
        track.spare = spare
        track.made_earlier |= any(generator.gi_running for generator in self._older_generators)
        earlier = track.iterator()
        if earlier is not None and earlier is not iterator:
            self.by_iterator[earlier] = Track(0, ())  # it is exhausted; keep it off the card
        while self._failed:  # the cell goes on, so that exception was handled
            self._failed.pop().recent.let_go()
        track.next_epoch(loader, iterator)
        track.loader = weakref.ref(loader, lambda _: self._by_loader.pop(key, None))
        track.iterator = weakref.ref(iterator, lambda _: self._iterator_ended(track))
        self.by_iterator[iterator] = track
        self.bring_forward(track)
        return track

    def _free_track_of(self, loader: Any) -> Track | None:
        last = self._by_loader.get(id(loader))
        if last and last.loader() is loader and last.free:
            return last
        return None

    def _at(self, stack: Frames) -> Track:
        """Return the track for this line. A loader that is made anew for each epoch is known only by that."""
        track = self._by_site.get(stack)
        if track is None or track.loader() is not None or not track.free:
            if len(self._by_site) >= _MOST_SITES:
                self._by_site.clear()
            track = Track(next(self._keys), stack)
            self._by_site[stack] = track
        return track

    def adopt(self, iterator: Any) -> Track:
        """Return a new track for an iterator that began before this guard."""
        track = Track(next(self._keys), frames_from(sys._getframe(3)))
        self.by_iterator[iterator] = track
        track.iterator = weakref.ref(iterator)
        track.epoch = 1
        track.made_earlier = True
        return track

    def _iterator_ended(self, track: Track) -> None:
        """Let the dataset go when it would have, unless an error may yet need explaining from it."""
        if track.recent.held and _is_unwinding():
            self._failed.append(track)
        else:
            track.recent.let_go()

    def release(self) -> None:
        """Drop every reference to the user's objects."""
        for track in (*self.all, *self.by_iterator.values(), *self._failed):
            track.subsets = []
            track.recent = Recent()
            # The callbacks of these two weak references lead back here.
            track.loader = NO_TRACK.loader
            track.iterator = NO_TRACK.iterator
            if track.pool:
                track.pool.state = None


def _is_a_new_bars(frame: FrameType) -> bool:
    """Return whether `tqdm.auto` is calling `iter` as it makes a bar, in case of an `async for`."""
    callers = (each for each, _ in itertools.islice(traceback.walk_stack(frame), 6))
    return any(
        each.f_code.co_name == "__init__" and each.f_globals.get("__name__") == "tqdm.asyncio"
        for each in callers
    )


def _is_unwinding() -> bool:
    """Return whether an exception is leaving the frame that has just dropped an iterator.

    Python hides that exception from a callback, but its traceback is one more reference to the frame.
    """
    frame: Any = sys._getframe(1)
    usual = sys.getrefcount(frame)
    frame = sys._getframe(2).f_back
    while frame and frame.f_code.co_flags & inspect.CO_GENERATOR:  # tqdm's, which even a `break` closes so
        frame = frame.f_back
    if frame is None or sys.getrefcount(frame) <= usual:
        return False
    # On Python 3.12, a generator that is being freed refers to that frame too.
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] not in _ONLY_DROP


def find_pool(track: Track, iterator: Any) -> None:
    """Give the track the pool of its iterator's workers, if it has any."""
    if not getattr(iterator, "_workers", None) or getattr(iterator, "_shutdown", False):
        return
    state = vars(iterator)
    if pools.ATTRIBUTE not in state:
        install_for_good(registry.ITERATOR_NOTES, iterator, pools.ATTRIBUTE, Pool.from_outside(iterator))
    pool = state[pools.ATTRIBUTE]
    track.pool = pool
    pool.state = state
    if missing := [name for name in pools.STATE if name not in state]:
        raise LookupError(f"its iterator has no {missing[0]}")
