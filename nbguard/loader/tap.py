"""The tap: a few wrappers on torch's loader classes that count and time batches while a guard runs.

What it learns of each loader goes into that loader's *track*. Each wrapper calls torch's own method, and
our bookkeeping runs inside `_careful`, so a fault in it costs the tap and never the training. Anything that
changes how a loader runs is left to `nbguard.loader.repair`.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from threading import get_ident
from time import perf_counter
from typing import Any

from nbguard.agent import worker
from nbguard.hooks import registry
from nbguard.hooks.installer import Installer, install_for_good
from nbguard.loader import pool as pools
from nbguard.loader import recent
from nbguard.loader.launch import LoaderWithAgents, Wiring, parameters_of
from nbguard.loader.pool import Pool
from nbguard.loader.repair.override import WorkerOverride
from nbguard.loader.repair.reach import Reach
from nbguard.loader.repair.repairs import Repairs
from nbguard.loader.repair.teardown import end_unreachable
from nbguard.loader.track import NO_TRACK, Track
from nbguard.loader.tracks import Tracks, find_pool
from nbguard.log import logger
from nbguard.patterns.errors import is_a_workers_death
from nbguard.record.layout import BATCH, EPOCH, TOTAL
from nbguard.record.ring import WORDS

_KEPT_LOSSES = 6


class Tap:
    def __init__(
        self,
        wiring: Wiring,
        notify: Callable[[str], None],
        counters: memoryview | None,
        between_steps: dict[object, Callable[[], None]],
    ) -> None:
        reach = Reach()
        self._tracks = Tracks()
        self.repairs = Repairs(wiring, reach)
        self.override = WorkerOverride(reach)
        self.delivered = 0  # by every loader
        self.steps = 0  # calls of backward()
        self.optimizer_steps = 0
        self.optimizer_steps_at_backward: int | None = None  # their count at the latest backward()
        self.bad_losses = 0  # the latest losses in a row that are not finite
        self.has_nan_weights = False  # it was seen during those. Only --stop-on-nan looks
        self.losses: collections.deque[float] = collections.deque(maxlen=_KEPT_LOSSES)  # the latest
        self.on_backward: Callable[[], None] | None = None
        self.on_pass: Callable[[Track], None] | None = None  # a loader begins a pass over its data
        self.after_backward: Callable[[Any], None] | None = None  # it is given the loss
        self.before_backward: Callable[[], None] | None = None
        self.check_limits: Callable[[], None] | None = None  # after each backward()
        self._between_steps = between_steps  # work that only the looping thread may do
        self._starting: set[int] = set()  # threads that are starting workers
        self._wiring = wiring
        self._notify = notify
        self.counters: Any = counters or [0] * WORDS  # in the record, so that a crash leaves the exact batch
        self._hooks = Installer()
        self._open = True  # until the guard ends
        self._agents = True  # new workers get agents, until a fault shows that torch is not as expected
        self.latest = NO_TRACK  # the track whose epoch is in the counters

    @property
    def tracks(self) -> list[Track]:
        return self._tracks.all

    @property
    def moves(self) -> int:
        return self.delivered + self.steps + self.optimizer_steps

    def note_older(self, namespace: dict[str, Any]) -> None:
        """Note what exists before the guard, to know the iterators that a rerun would not make again."""
        self._tracks.note_older(list(namespace.values()))

    def install(self) -> None:
        wrappers = {
            registry.LOADER_ITER: self.override.wrap_iter,
            registry.FASTAI_ITERATORS: self.override.wrap_fastai,
            registry.ITERATOR_INIT: self._wrap_init,
            registry.ITERATOR_INIT_WORKERS: functools.partial(self._wrap_init, with_workers=True),
            registry.ITERATOR_RESET: self._wrap_reset,
            registry.ITERATOR_NEXT: self._wrap_next,
            registry.ITERATOR_NEXT_INDEX: self._wrap_next_index,
            registry.ITERATOR_GET_DATA: self._wrap_get_data,
            registry.ITERATOR_PUT_INDEX: self.repairs.wrap_put_index,
            registry.ITERATOR_SHUTDOWN: self._wrap_shutdown,
        }
        for hook, make_wrapper in wrappers.items():
            self._hooks.install(hook, make_wrapper, self._give_up)

    @property
    def starts_workers(self) -> bool:
        """Return whether the calling thread is starting a loader's workers."""
        return get_ident() in self._starting

    def close(self) -> None:
        """Make the wrappers only pass calls on from now on."""
        self._open = False
        self.override.is_on = False
        self.on_backward = None
        self.before_backward = None
        self.check_limits = None
        self.on_pass = None
        self.latest = NO_TRACK

    def remove(self) -> None:
        self.close()
        self._hooks.remove()

    def release(self) -> None:
        """Drop every reference to the user's objects."""
        self._between_steps.clear()
        self.override.close()
        self.repairs.release()
        self._tracks.release()
        self._wiring.slots.close()

    @contextlib.contextmanager
    def _careful(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        """Tell the user of a fault in the tap, and give no more workers an agent."""
        if is_a_workers_death(error):
            raise error
        self._agents = False
        logger.warning("The tap failed", exc_info=error)
        version = getattr(sys.modules.get("torch"), "__version__", "")
        self._notify(
            f"The DataLoader of torch {version} is not built as nbguard expects, so workers are "
            f"watched from outside, with less detail. ({type(error).__name__}: {error})"
        )

    def _wrap_next(self, stock: Any) -> Any:
        def __next__(iterator: Any) -> Any:  # runs for every batch, so `_waiting` is written out
            __tracebackhide__ = True
            track = self.latest
            if track.iterator() is not iterator:
                if not self._open:
                    return stock(iterator)
                track = self._tracks.by_iterator.get(iterator) or self._adopt(iterator)
                self._tracks.bring_forward(track)
            began = perf_counter()
            track.wait_began = began
            track.waiter = get_ident()
            try:
                batch = stock(iterator)
            except StopIteration:
                track.ran_out(iterator, self.delivered)
                track.recent.let_go()
                raise
            except BaseException as error:
                self._raised(track, iterator, error)
                raise
            finally:
                track.waiter = 0
                now = perf_counter()
                track.last_seen = now
                track.waited += now - began
            if track is not self.latest and self._open:
                self.latest = track
                self.counters[EPOCH] = track.own_epoch or track.epoch
                self.counters[TOTAL] = track.total or 0
            number = track.batch + 1
            track.batch = number
            self.counters[BATCH] = number
            track.delivered += 1
            self.delivered += 1
            track.error = None
            if self._between_steps:
                self._work_between_steps()
            return batch

        return __next__

    def _work_between_steps(self) -> None:
        if not self._open:
            return
        for key in list(self._between_steps):
            if work := self._between_steps.pop(key, None):  # else another thread has taken it
                work()

    def _wrap_init(self, stock: Any, with_workers: bool = False) -> Any:
        def __init__(iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
            __tracebackhide__ = True
            track = None
            handed = loader
            if self._open:
                with self._careful():
                    track = self._begin_epoch(loader, iterator)
                    track.pool = None
                    if with_workers and self._agents:
                        handed = self._with_agents(loader, iterator, track)
            if track is None:
                stock(iterator, loader, *args, **kwargs)
                return
            track.starting = True
            if track.pool:
                self._starting.add(get_ident())
            try:
                with self._waiting(track, iterator), self.repairs.starting(handed, track, iterator):
                    stock(iterator, handed, *args, **kwargs)
            finally:
                self._starting.discard(get_ident())
            track.starting = False
            with self._careful():
                track.count_batches(iterator)
                find_pool(track, iterator)
                self.repairs.enlist(track, iterator, handed)
                track.note_shipment()

        return __init__

    def _begin_epoch(self, loader: Any, iterator: Any) -> Track:
        self.latest = NO_TRACK
        track = self._tracks.begin_epoch(loader, iterator)
        track.steps_before = self.steps
        track.own_epoch = None
        if self.on_pass:
            self.on_pass(track)
        return track

    def _with_agents(self, loader: Any, iterator: Any, track: Track) -> Any:
        """Return the stand-in for the loader that gives each of this iterator's workers an agent."""
        home = vars(sys.modules[type(iterator).__module__])
        loop = home.get("_worker_loop") or sys.modules["torch.utils.data._utils.worker"]._worker_loop
        if missing := worker.PARAMETERS.difference(parameters_of(loop)):
            raise LookupError(f"its worker loop has no {min(missing)}")
        handed = LoaderWithAgents(loader, self._wiring, track.room)
        track.pool = handed.pool
        install_for_good(registry.ITERATOR_NOTES, iterator, pools.ATTRIBUTE, handed.pool)
        handed.pool.state = vars(iterator)
        return handed

    def _wrap_reset(self, stock: Any) -> Any:
        def _reset(iterator: Any, loader: Any, first_iter: bool = False, **more: Any) -> None:
            __tracebackhide__ = True
            track = None
            broken = False
            if self._open and not first_iter:  # persistent workers begin another epoch
                with self._careful():
                    is_new_to_us = iterator not in self._tracks.by_iterator
                    broken = is_new_to_us and self.repairs.must_restart(iterator)
                    if not broken:
                        track = self._begin_epoch(loader, iterator)
                        find_pool(track, iterator)
                        self.repairs.enlist(track, iterator)
            if broken:
                self.repairs.restart(iterator, loader)
            elif track is None or track.pool is None:
                stock(iterator, loader, first_iter, **more)
            else:
                track.pool.forget_epoch()
                track.pool.resuming = True
                with self._waiting(track, iterator):
                    stock(iterator, loader, first_iter, **more)
                for member in track.pool.members:
                    member.forget_earlier_epochs()
                track.pool.resuming = False
                track.count_batches(iterator)

        return _reset

    def _wrap_next_index(self, stock: Any) -> Any:
        recent_name = recent.ATTRIBUTE
        pool_name = pools.ATTRIBUTE

        def _next_index(iterator: Any) -> Any:
            __tracebackhide__ = True
            indices = stock(iterator)
            # Not by vars(), which makes every attribute of a plain iterator slower for torch to read.
            asked = getattr(iterator, recent_name, None)
            if asked is not None:
                asked.append(indices)
                asked.total += 1
            pool = getattr(iterator, pool_name, None)
            if pool and hasattr(iterator, "_task_info"):
                pool.remember(getattr(iterator, "_send_idx", None), indices, iterator._task_info)
            return indices

        return _next_index

    def _wrap_get_data(self, stock: Any) -> Any:
        """Wrap the wait for a worker's answer, to note the order in which batches arrive.

        It also lets a replacer of workers step in, since a second wrapper would cost a call for each batch.
        """
        find = self.repairs.replacers.get

        def _get_data(iterator: Any) -> Any:
            __tracebackhide__ = True
            replacer = find(iterator)
            answer = replacer.get_data(stock, iterator) if replacer else stock(iterator)
            asked: Any = getattr(iterator, recent.ATTRIBUTE, None)
            arrived = getattr(asked, "arrived", None)
            if arrived is not None:
                with contextlib.suppress(KeyError, TypeError):  # it is no batch
                    arrived.append(vars(iterator)[pools.ATTRIBUTE].indices[answer[0]])
            return answer

        return _get_data

    def _wrap_shutdown(self, stock: Any) -> Any:
        def _shutdown_workers(iterator: Any) -> None:
            __tracebackhide__ = True
            if any(each._parent_pid != os.getpid() for each in vars(iterator).get("_workers", ())[:1]):
                return  # a worker collects the kernel's garbage; torch would only print an AssertionError
            pool: Pool | None = vars(iterator).get(pools.ATTRIBUTE) if self._open else None
            members = pool.members if pool else []
            with self._careful():
                for member in members:
                    member.dismiss()
                if pool and self.repairs.allowed:
                    end_unreachable(iterator, pool)
            try:
                with self.repairs.shutting_down(iterator):
                    stock(iterator)
            finally:
                if pool:
                    pool.state = None
                with self._careful():
                    for member in members:
                        member.release()

        return _shutdown_workers

    @contextlib.contextmanager
    def _waiting(self, track: Track, iterator: Any) -> Iterator[None]:
        """Time a block in which this thread waits for the loader, and note any error that it raises."""
        __tracebackhide__ = True
        track.wait_began = perf_counter()
        track.waiter = get_ident()
        try:
            yield
        except BaseException as error:
            self._raised(track, iterator, error)
            raise
        finally:
            track.waiter = 0
            track.last_seen = perf_counter()
            track.waited += track.last_seen - track.wait_began

    def _raised(self, track: Track, iterator: Any, error: BaseException) -> None:
        with self._careful():
            if isinstance(error, Exception):
                track.fail(error)
            self.repairs.after_error(track, iterator, error)

    def _adopt(self, iterator: Any) -> Track:
        """Return a new track for an iterator that began before this guard."""
        track = self._tracks.adopt(iterator)
        with self._careful():
            track.describe(iterator, iterator._dataset, prefix="_")
            track.batch = iterator._num_yielded
            track.steps_before = self.steps - track.batch
            track.count_batches(iterator)
            find_pool(track, iterator)
            self.repairs.enlist(track, iterator)
        return track
