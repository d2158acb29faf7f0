"""The indices of a loader's last few batches, and the means to fetch them again elsewhere."""

from __future__ import annotations

import collections
from dataclasses import dataclass
from typing import Any

ATTRIBUTE = "_nbguard_recent"  # on the iterator
LATE_BY = 8  # batches; a GPU's error can surface that much later. A judgement call


@dataclass(frozen=True)
class Source:
    """What fetching a sample takes."""

    dataset: Any
    collate_fn: Any
    batched: bool
    init_fn: Any
    num_workers: int

    @classmethod
    def of(cls, loader: Any, num_workers: int) -> Source:
        init_fn = loader.worker_init_fn if num_workers else None
        return cls(loader.dataset, loader.collate_fn, loader._auto_collation, init_fn, num_workers)


class Asked(collections.deque[Any]):
    """Each batch's indices as the sampler gave them, the newest last."""

    __slots__ = ("total",)

    def __init__(self, maxlen: int | None = None) -> None:
        super().__init__(maxlen=maxlen)
        self.total = 0  # in this epoch


class Recent:
    def __init__(self) -> None:
        self.asked = Asked()
        self._earlier: list[Any] = []  # delivered in the epoch before
        # An error frees a loader that was written inside its `for`, so this is held until the epoch ends.
        self.source: Source | None = None

    def next_epoch(self, loader: Any, delivered: int) -> None:
        self._earlier = self.delivered(delivered)
        ahead = loader.num_workers * (loader.prefetch_factor or 0)
        self.asked = Asked(maxlen=LATE_BY + ahead + 1)
        self.source = Source.of(loader, loader.num_workers)

    def delivered(self, count: int) -> list[Any]:
        """Oldest first, given how many this epoch has delivered. It assumes that they come in order."""
        asked = list(self.asked)
        ahead = max(0, self.asked.total - count)
        return [*self._earlier, *asked[: max(0, len(asked) - ahead)]][-LATE_BY:]
