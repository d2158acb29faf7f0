"""Which track each iterator belongs to. A loader keeps one track from epoch to epoch."""

from __future__ import annotations

import itertools
import sys
import weakref
from typing import Any

from nbguard.agent.facts import frames_from
from nbguard.loader import pool as pools
from nbguard.loader.pool import Pool
from nbguard.loader.recent import Recent
from nbguard.loader.track import Track
from nbguard.model.code import Frames

_MOST_TRACKS = 24


class Tracks:
    def __init__(self) -> None:
        self.all: list[Track] = []  # replaced, never changed, since the watchdog reads it
        self.by_iterator: weakref.WeakKeyDictionary[Any, Track] = weakref.WeakKeyDictionary()
        self._keys = itertools.count(1)

    def begin_epoch(self, loader: Any, iterator: Any) -> Track:
        track = self.by_iterator.get(iterator)
        track = track or next((t for t in self.all if t.loader() is loader and t.free), None)
        if track is None:
            # A loader that is made anew for each epoch is known by the line that iterates it.
            stack = frames_from(sys._getframe(3))
            same = (t for t in self.all if t.stack == stack and t.loader() is None and t.free)
            track = next(same, None) or self._new(stack)
        if (earlier := track.iterator()) is not None and earlier is not iterator:
            self.by_iterator[earlier] = Track(0, ())  # it is exhausted; keep it off the card
        for other in self.all:
            if other.iterator() is None:  # its loop was left early
                other.recent.source = None
        track.next_epoch(loader, iterator)
        self.by_iterator[iterator] = track
        return track

    def adopt(self, iterator: Any) -> Track:
        """An iterator that began before this guard."""
        track = self.by_iterator[iterator] = self._new(frames_from(sys._getframe(3)))
        track.iterator, track.epoch = weakref.ref(iterator), 1
        return track

    def _new(self, stack: Frames) -> Track:
        track = Track(next(self._keys), stack)
        tracks = [*self.all, track]
        if len(tracks) > _MOST_TRACKS:
            over = [t for t in tracks[:-1] if t.exhausted or t.iterator() is None]
            for old in sorted(over, key=lambda t: not t.free)[:1]:
                tracks.remove(old)
        self.all = tracks
        return track

    def release(self) -> None:
        """Drop every reference to the user's objects."""
        for track in self.all:
            track.subsets, track.recent = [], Recent()
            if track.pool:
                track.pool.state = None


def find_pool(track: Track, iterator: Any) -> None:
    if not getattr(iterator, "_workers", None) or getattr(iterator, "_shutdown", False):
        return
    state = vars(iterator)
    if pools.ATTRIBUTE not in state:
        state[pools.ATTRIBUTE] = Pool.from_outside(iterator)
    track.pool = pool = state[pools.ATTRIBUTE]
    pool.state = state
    if missing := [name for name in pools.STATE if name not in state]:
        raise LookupError(f"its iterator has no {missing[0]}")
