"""The one thread that writes a cell's files, and the choice of how often a checkpoint is taken."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

USUAL_INTERVAL_S = 60.0
# The share of the run's time that checkpoints may take. The rest of 2% is for snapshots of the small state.
_MOST_COST = 0.018


class Writer:
    def __init__(self, every: float | None) -> None:
        self._every = every
        self._pool = ThreadPoolExecutor(1, "nbguard-checkpoint")
        self._latest: Future[None] | None = None
        self._latest_copy: Future[None] | None = None
        self.longest_s = 0.0  # the longest that a checkpoint has taken, until it was on disk
        self.due_at = time.monotonic() + self.interval(0)

    def interval(self, cost: float) -> float:
        """Return the seconds between two checkpoints that each cost so many seconds."""
        return self._every or max(USUAL_INTERVAL_S, cost / _MOST_COST)

    @property
    def is_busy(self) -> bool:
        """Whether a checkpoint is still being written."""
        return self._latest_copy is not None and not self._latest_copy.done()

    def submit(self, job: Callable[[], None]) -> None:
        """Queue a job. Jobs run in order, and each must deal with its own errors."""
        self._latest = self._pool.submit(job)

    def submit_copy(self, job: Callable[[], None]) -> None:
        self.submit(job)
        self._latest_copy = self._latest

    def wait(self) -> None:
        if self._latest:
            wait([self._latest])

    def close(self) -> None:
        self._pool.shutdown()
