"""The tap's part in repairs: what surrounds the start of workers, and each iterator's mender."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from nbguard.agent.objects import is_a
from nbguard.loader import pool as pools
from nbguard.loader import rebuilding, teardown
from nbguard.loader.launch import LoaderWithAgents, Wiring
from nbguard.loader.mending import Mender
from nbguard.loader.reach import Reach
from nbguard.loader.shipping import Shipment, in_a_notebook
from nbguard.loader.track import Track


class Repairs:
    def __init__(self, wiring: Wiring, reach: Reach) -> None:
        self._reach = reach
        self.allowed = True  # not --observe
        self._recovers = False
        self._wiring = wiring
        self.menders: weakref.WeakKeyDictionary[Any, Mender] = weakref.WeakKeyDictionary()
        self.by_track: dict[int, Mender] = {}
        self._by_pool: dict[object, Mender] = {}  # an iterator that is being collected is no longer a key
        self.mended: set[int] = set()  # tracks that have had a mender

    def set_recovering(self, on: bool) -> None:
        if on != self._recovers:
            self._recovers = on
            for mender in list(self.by_track.values()):
                mender.take_charge(on)

    @contextlib.contextmanager
    def starting(self, handed: Any, track: Track, iterator: Any) -> Iterator[None]:
        __tracebackhide__ = True
        with contextlib.ExitStack() as stack:
            if isinstance(handed, LoaderWithAgents) and self._reach.here:
                pool = handed.pool
                if self.allowed and pool.start_method != "fork" and in_a_notebook():
                    pool.shipment = Shipment()
                    stack.enter_context(pool.shipment.open())
                if self._recovers and _mendable(track, iterator):
                    handed.multiprocessing_context.recovers = True
                    stack.enter_context(_workers_hidden_from_torch())
            yield

    def enlist(self, track: Track, iterator: Any, handed: Any = None) -> None:
        if track.pool is None or not self._reach.here:
            return
        state = vars(iterator)
        if isinstance(handed, LoaderWithAgents):
            state[rebuilding.ATTRIBUTE] = rebuilding.Recipe.of(handed.multiprocessing_context, state)
        if iterator in self.menders:
            self.menders[iterator].next_epoch()
        elif _mendable(track, iterator) and rebuilding.ATTRIBUTE in state and not state.get("_shutdown"):
            state[rebuilding.ATTRIBUTE].context.wiring = self._wiring
            mender = self.menders[iterator] = self.by_track[track.key] = Mender(
                track, track.pool, state, id(iterator)
            )
            self._by_pool[track.pool] = mender
            self.mended.add(track.key)
            if self._recovers:
                mender.take_charge(True)

    @contextlib.contextmanager
    def shutting_down(self, iterator: Any) -> Iterator[None]:
        __tracebackhide__ = True
        pool = vars(iterator).get(pools.ATTRIBUTE)
        mender = self._by_pool.pop(pool, None)
        if mender and self.by_track.get(mender.track.key) is mender:
            del self.by_track[mender.track.key]
        if mender and mender.automatic and not mender.before_shutdown():
            teardown.retire(iterator)
        yield
        if mender and mender.automatic:  # torch's SIGTERM does not end one that is stopped
            teardown.kill(mender.pool.members)
            teardown.bury(mender.pool.members)

    def release(self) -> None:
        for iterator, mender in list(self.menders.items()):
            if mender.automatic or mender.pool.rebuilt:
                mender.hand_back(iterator)
        self.menders.clear()
        self.by_track.clear()
        self._by_pool.clear()


def _mendable(track: Track, iterator: Any) -> bool:
    """torchdata's workers have a state of their own, which new ones would lack."""
    return not track.iterable and is_a(iterator, "torch", "_MultiProcessingDataLoaderIter")


@contextlib.contextmanager
def _workers_hidden_from_torch() -> Iterator[None]:
    """From the first moment: see `rebuilding.show_torch_the_workers`."""
    handling: Any = sys.modules["torch.utils.data._utils.signal_handling"]
    stock = handling._set_worker_pids
    handling._set_worker_pids = lambda key, pids: stock(key, ())
    try:
        yield
    finally:
        handling._set_worker_pids = stock
