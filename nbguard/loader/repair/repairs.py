"""The tap's part in repairs: what surrounds the start of workers, and each iterator's replacer."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

from nbguard.agent.objects import is_a
from nbguard.hooks import registry
from nbguard.hooks.installer import install_for_good, installed
from nbguard.loader import pool as pools
from nbguard.loader.launch import LoaderWithAgents, Wiring
from nbguard.loader.repair import rebuilding, teardown
from nbguard.loader.repair.reach import Reach
from nbguard.loader.repair.replace import Replacer
from nbguard.loader.shipping import Shipment, in_a_notebook
from nbguard.loader.track import Track


class Repairs:
    def __init__(self, wiring: Wiring, reach: Reach) -> None:
        self._reach = reach
        self.allowed = True  # not --observe
        self._recovers = False
        self._wiring = wiring
        self.replacers: weakref.WeakKeyDictionary[Any, Replacer] = weakref.WeakKeyDictionary()
        self.by_track: dict[int, Replacer] = {}
        self._by_pool: dict[object, Replacer] = {}  # an iterator that is being collected is no longer a key
        self.recovered: set[int] = set()  # tracks that have had a replacer

    def set_recovering(self, on: bool) -> None:
        if on != self._recovers:
            self._recovers = on
            for replacer in list(self.by_track.values()):
                replacer.take_charge(on)

    @contextlib.contextmanager
    def starting(self, handed: Any, track: Track, iterator: Any) -> Iterator[None]:
        __tracebackhide__ = True
        with contextlib.ExitStack() as stack:
            if isinstance(handed, LoaderWithAgents) and self._reach.here:
                pool = handed.pool
                if self.allowed and pool.start_method != "fork" and in_a_notebook():
                    pool.shipment = Shipment()
                    stack.enter_context(pool.shipment.open())
                if self._recovers and _replaceable(track, iterator):
                    handed.multiprocessing_context.recovers = True
                    stack.enter_context(installed(registry.WORKER_PIDS, _hiding_the_workers))
            yield

    def enlist(self, track: Track, iterator: Any, handed: Any = None) -> None:
        if track.pool is None or not self._reach.here:
            return
        state = vars(iterator)
        if isinstance(handed, LoaderWithAgents):
            recipe = rebuilding.Recipe.of(handed.multiprocessing_context, state)
            install_for_good(registry.ITERATOR_NOTES, iterator, rebuilding.ATTRIBUTE, recipe)
        if iterator in self.replacers:
            self.replacers[iterator].next_epoch()
        elif _replaceable(track, iterator) and rebuilding.ATTRIBUTE in state and not state.get("_shutdown"):
            state[rebuilding.ATTRIBUTE].context.wiring = self._wiring
            replacer = self.replacers[iterator] = self.by_track[track.key] = Replacer(
                track, track.pool, state, id(iterator)
            )
            self._by_pool[track.pool] = replacer
            self.recovered.add(track.key)
            if self._recovers:
                replacer.take_charge(True)

    @contextlib.contextmanager
    def shutting_down(self, iterator: Any) -> Iterator[None]:
        __tracebackhide__ = True
        pool = vars(iterator).get(pools.ATTRIBUTE)
        replacer = self._by_pool.pop(pool, None)
        if replacer and self.by_track.get(replacer.track.key) is replacer:
            del self.by_track[replacer.track.key]
        if replacer and replacer.automatic and not replacer.before_shutdown():
            teardown.retire(iterator)
        yield
        if replacer and replacer.automatic:  # torch's SIGTERM does not end one that is stopped
            teardown.kill(replacer.pool.members)
            teardown.bury(replacer.pool.members)

    def release(self) -> None:
        for iterator, replacer in list(self.replacers.items()):
            if replacer.automatic or replacer.pool.rebuilt:
                replacer.hand_back(iterator)
        self.replacers.clear()
        self.by_track.clear()
        self._by_pool.clear()


def _replaceable(track: Track, iterator: Any) -> bool:
    """torchdata's workers have a state of their own, which new ones would lack."""
    return not track.iterable and is_a(iterator, "torch", "_MultiProcessingDataLoaderIter")


def _hiding_the_workers(stock: Any) -> Any:
    """From the first moment: see `rebuilding.show_torch_the_workers`."""
    return lambda key, pids: stock(key, ())
