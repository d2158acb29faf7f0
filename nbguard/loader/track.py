"""A *track* is one loader's progress in one guard. The looping thread writes it; the watchdog reads it."""

from __future__ import annotations

import collections
import contextlib
import time
from dataclasses import dataclass, field
from typing import Any

from nbguard.agent.facts import describe
from nbguard.agent.objects import attributes
from nbguard.hooks import registry
from nbguard.hooks.installer import install_for_good
from nbguard.loader import contents, recent
from nbguard.loader.pool import Pool
from nbguard.loader.recent import Recent, Source
from nbguard.loader.shipping import Shipment, in_a_notebook
from nbguard.log import optional
from nbguard.model.agent import Handle
from nbguard.model.code import Error, Frames
from nbguard.model.evidence import Emptiness, LostBatch, Part

_MOST_KEPT = 8  # lost batches of earlier epochs


def _nothing() -> None:
    return None


@dataclass(slots=True, eq=False)  # slots, since each batch sets several of these
class Track:
    """What is known of one loader. It holds the loader and its iterator weakly, so workers end as usual."""

    key: int
    stack: Frames  # where it was first iterated
    # These two are weak references: call one to get its object, or None.
    loader: Any = _nothing
    iterator: Any = _nothing
    pool: Pool | None = None
    dataset: str = ""  # the name of its class
    iterable: bool = False
    num_workers: int = 0
    own_timeout: float = 0.0
    has_init_fn: bool = False
    subsets: list[Any] = field(default_factory=list)  # the index lists of any Subsets, from the outside in
    total: int | None = None  # batches in an epoch
    epoch: int = 0  # passes over the data
    own_epoch: int | None = None  # what the user's loop or the Trainer is at in this pass
    starts: int = 0  # how many times its workers have been started
    remade: bool = False  # the latest epoch has another DataLoader object than the one before
    batch: int = 0  # batches delivered in this epoch
    delivered: int = 0  # batches delivered in all epochs
    steps_before: int = 0  # calls of backward() before this epoch began
    exhausted: bool = False
    starting: bool = False  # its iterator is being made, or failed to be
    spare: bool = False  # its iterator was made by a progress bar, which will make another to use
    made_earlier: bool = False  # its iterator, or the generator around that, is older than the guard
    waiter: int = 0  # the thread that is inside the loader
    waited: float = 0.0  # seconds inside the loader
    _began: float = field(default_factory=time.perf_counter)
    wait_began: float = field(default_factory=time.perf_counter)
    last_seen: float = field(default_factory=time.perf_counter)
    error: Error | None = None
    past_losses: list[LostBatch] = field(default_factory=list)
    past_handles: list[Handle] = field(default_factory=list)
    parts: tuple[Part, ...] = ()  # what may have failed to reach a spawned worker
    cuda_lines: Frames = ()  # lines of its code that use a GPU
    shipped: tuple[Part, ...] = ()  # the definitions that were sent to its workers by value
    # Loaded in the kernel, and not yet reported.
    unsent: collections.deque[LostBatch] = field(default_factory=collections.deque)
    replacements: int = 0  # goes up as a replacement of its workers begins, and again as it ends
    tainted: set[int] = field(default_factory=set)  # samples that crashed or hung a worker
    room: tuple[int, int] | None = None  # workers and batches on order, once memory has run short
    recent: Recent = field(default_factory=Recent)

    # Since any loader last gave a batch: how often this one has had none, and from when to when.
    empties: int = 0
    empty_span: tuple[float, float] = (0.0, 0.0)
    empty_at: tuple[int, int] = (-1, -1)  # the batches of this loader by then, and of all
    emptiness: Emptiness | None = None

    def ran_out(self, iterator: Any, delivered_by_all: int) -> None:
        """Note that its iterator has raised StopIteration, and count an epoch that gave no batch."""
        used_up = bool(self.batch) and (self.exhausted or not self.delivered)
        self.exhausted = True
        if self.batch and not used_up:
            return
        now = time.perf_counter()
        again = self.empty_at == (self.delivered, delivered_by_all)
        if again:
            self.empties += 1
            since, _ = self.empty_span
        else:
            self.empties = 1
            since = now
        self.empty_span = since, now
        if not (again and self.emptiness and self.emptiness.used_up == used_up):
            self.empty_at = self.delivered, delivered_by_all
            self.emptiness = Emptiness(0, used_up)
            if not used_up:
                with optional("Finding why a loader is empty"):
                    self.emptiness = contents.emptiness(iterator)

    def describe(self, source: Any, dataset: Any, prefix: str = "") -> None:
        """Copy the settings from `source`, which is a loader, or with `prefix="_"` an iterator."""
        inner, self.subsets = contents.subset_chain(dataset)
        if type(inner).__name__ == "_FakeLoader":  # fastai's, around the real one
            inner = attributes(attributes(inner).get("d")).get("dataset", inner)
        self.dataset = type(inner).__name__
        self.iterable = bool(source._dataset_kind)
        self.num_workers = getattr(source, prefix + "num_workers")
        self.own_timeout = getattr(source, prefix + "timeout")
        self.has_init_fn = getattr(source, prefix + "worker_init_fn", None) is not None

    @property
    def wait(self) -> object:
        """Return a value that differs from one wait for a batch to the next."""
        return self.wait_began, self.replacements

    @property
    def active(self) -> float:
        """Return the seconds inside the loader and in the steps between, but not those between epochs."""
        return self.last_seen - self._began

    @property
    def busy(self) -> bool:
        """Return whether it needs watching: a thread is inside it, or it has running workers."""
        return bool(self.waiter or (self.pool and self.pool.state))

    @property
    def free(self) -> bool:
        """Return whether the loader's next iterator can carry on in this track."""
        over = self.exhausted or self.iterator() is None
        died = self.pool is not None and any(member.died for member in self.pool.members)
        return over and not self.waiter and self.error is None and not died

    def source(self) -> Source | None:
        """Return what is needed to fetch its samples again, or None if that is gone."""
        loader = self.loader()
        source = self.recent.source
        if source is None and loader is not None:
            return Source.of(loader, self.num_workers)
        return source

    def data(self) -> Any:
        """Return the dataset, while anything still holds it."""
        loader = self.loader()
        source = self.recent.source
        if source:
            return source.dataset
        if loader is not None:
            return loader.dataset
        return getattr(self.iterator(), "_dataset", None)

    def next_epoch(self, loader: Any, iterator: Any) -> None:
        if self.pool is not None:
            for member in self.pool.members:
                member.refresh()
            losses = self.past_losses + self.pool.lost(None, at_queue=False)
            self.past_losses = losses[:_MOST_KEPT]
            handles = self.past_handles + [h for member in self.pool.members for h in member.handles]
            self.past_handles = list(dict.fromkeys(handles))
        if self.exhausted:
            self.total = self.batch
        with contextlib.suppress(AttributeError):  # a library's own kind of loader
            self.recent.next_epoch(loader, self.batch)
            install_for_good(registry.ITERATOR_NOTES, iterator, recent.ATTRIBUTE, self.recent.asked)
        self.remade = bool(self.epoch) and self.loader() is not loader
        self.epoch += 1
        self.batch = 0
        self.exhausted = False
        now = time.perf_counter()
        self._began = now - self.active
        self.last_seen = now
        self.describe(loader, loader.dataset)
        if self.num_workers and self.iterator() is not iterator:  # persistent workers keep their iterator
            self.starts += 1

    def count_batches(self, iterator: Any) -> None:
        with optional("Counting an epoch's batches"):
            self.total = contents.batches_per_epoch(iterator) or self.total

    def note_shipment(self) -> None:
        if self.pool and self.pool.shipment and not self.shipped:
            self.shipped = contents.shipped_parts(self.pool.shipment.sent.values())

    def fail(self, error: Exception) -> None:
        self.error = describe(error)
        if self.pool is not None:
            self.look_inside()  # now, while the iterator is sure to exist

    def look_inside(self) -> None:
        """Search the loader for what could not be sent to a worker, and for lines that use a GPU."""
        pool = self.pool
        if pool is None:
            return
        state = pool.state
        if state is None:
            return
        for member in pool.members:
            member.refresh()
        errors = [self.error, *(member.fatal for member in pool.members)]
        errors += [error for member in pool.members for error, _ in list(member.losses.values())]
        text = "\n".join(error.message for error in errors if error)
        is_starting = self.starting or any(member.phase == "starting" for member in pool.members)
        if pool.start_method != "fork" and is_starting:
            self.parts = _unsendable(state, pool.shipment, text)
        if "cuda" in text.lower() or any(member.sends_cuda for member in pool.members):
            self.cuda_lines = contents.lines_that_use_cuda(state)


def _unsendable(state: dict[str, Any], shipment: Shipment | None, message: str) -> tuple[Part, ...]:
    """Return the very object that the pickler failed on if that is known, or else those that may be."""
    if shipment:
        exact = contents.unsendable_value(state, shipment.sent.values(), shipment.in_hand)
        if exact:
            return exact
    return contents.unsendable_parts(state, message, from_cells=in_a_notebook() and not shipment)


NO_TRACK = Track(0, ())  # its iterator is nobody's
