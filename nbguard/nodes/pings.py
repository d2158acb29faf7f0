"""Tell a rank that only holds the GIL from one that is dead, stopped or cut off.

Both fall silent, since no Python thread runs in either. But torch's `queue_pop` waits for an item and then
takes it, all in C++. So each rank keeps a thread in that call, and a reader *pings* a silent rank by pushing
an item. If the item goes, the process is alive. The thread needs the GIL to wait again, so each ping has a
number and a queue of its own.
"""

from __future__ import annotations

import itertools
import threading
import time

from nbguard.log import optional
from nbguard.nodes.connection import Connection
from nbguard.nodes.job import Job

_ENTERING_S = 0.1  # the time that the thread is given to get into its call
_numbers = itertools.count(1)


def can_answer(job: Job, connection: Connection) -> bool:
    """Return whether this rank can wait for pings.

    A store that rank 0 runs may end first, in a healthy job, and torch would then log each broken wait.
    """
    has_queues = hasattr(connection.store, "queue_pop") and getattr(connection.store, "libuvBackend", False)
    return job.store_outlives_ranks and bool(has_queues)


def send(connection: Connection, key: str) -> None:
    """Ping a rank, unless another reader has sent this ping already."""
    if connection.store.add(f"{key}/sent", 1) == 1:
        connection.store.queue_push(key, "ping")


def is_answered(connection: Connection, key: str) -> bool:
    return not connection.store.check([key])  # not queue_len, which holds the GIL while it waits


class Answerer:
    """The thread that waits for pings."""

    def __init__(self, job: Job, life: str, address: str) -> None:
        self._job = job
        self._address = address
        self._life = life
        self._waiting = 0, 0.0  # for which ping, and since when
        self._wanted = True
        self._lock = threading.Lock()  # so that `stop` wakes the last wait that will ever begin
        self.connection: Connection | None = None
        self.thread = threading.Thread(target=self._run, name="nbguard-pings", daemon=True)
        self.thread.start()

    @property
    def number(self) -> int:
        """The number of the ping that would be answered now, or 0."""
        number, since = self._waiting
        return number if time.monotonic() - since >= _ENTERING_S else 0

    def stop(self, through: Connection) -> None:
        """End the thread, with a ping through another connection."""
        with self._lock:
            self._wanted = False
            number, _ = self._waiting
        if number and not through.is_closed():
            send(through, self._job.ping_key(self._job.rank, self._life, number))

    def _run(self) -> None:
        with optional("Waiting for a ping"):
            connection = self.connection = Connection(self._address, self._job.store_port)
            while number := self._next():
                connection.store.queue_pop(self._job.ping_key(self._job.rank, self._life, number))
        self._waiting = 0, 0.0

    def _next(self) -> int:
        with self._lock:
            number = next(_numbers) if self._wanted else 0
            self._waiting = number, time.monotonic()
        return number
