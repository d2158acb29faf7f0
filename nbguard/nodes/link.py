"""A rank's link to its job's store: one thread that writes its status, and may read the others'.

The watchdog only leaves a status here and takes what has been read, so it never waits for the store.
"""

from __future__ import annotations

import functools
import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable

from nbguard.hooks import registry
from nbguard.hooks.installer import install_for_good
from nbguard.log import optional
from nbguard.model.ranks import Recorded
from nbguard.nodes import flight_recorder, pings
from nbguard.nodes.connection import Connection, reach
from nbguard.nodes.job import Job
from nbguard.nodes.roster import Roster, pulse

ROLL_CALL_S = 3.0  # after a connection to some rank has broken, the time to find out which
_ROUND_S = 1.0
_STALLED_ROUND_S = 0.5
_URGENT_ROUND_S = 0.2
_WRITE_EVERY_S = 0.9
_STALLED_S = 2.0  # a rank that has stood still for this long has time to read every status
_RECORDER_S = 4.0  # and after this long, it reads the Flight Recorder
_LOST_S = 8.0  # with no answer from the store
_LONGEST_STEP_S = 1.5  # between two looks, so that a time in which this process did not run hardly counts
_AT_EXIT_S = 1.0
_CONNECTING_S = 15.0  # torch's name lookups may take this long, and nothing can break them off

_counts = itertools.count(1)
_links: weakref.WeakSet[Link] = weakref.WeakSet()


@functools.cache
def _life(pid: int, restart: int) -> str:
    """Return the name of this process among all that have been, or will be, the same rank."""
    return f"{restart}-{os.urandom(4).hex()}"


@functools.cache
def end_links_at_exit() -> None:
    """Have each link's threads end before Python does.

    If a thread returns from one of torch's calls while Python shuts down, the process aborts.
    """
    install_for_good(registry.STORE_AT_EXIT, _end_links)


def _end_links() -> None:
    for link in list(_links):
        link.end()


class Link:
    def __init__(self, job: Job, reads: bool) -> None:
        self.job = job
        self.roster = Roster(job) if reads else None
        self.recorded: Recorded | None = None
        self._pid = os.getpid()
        self._life = _life(self._pid, job.restart)
        self._offered: Callable[[], bytes] | None = None
        self._written: Callable[[], bytes] | None = None
        self._written_at = -_WRITE_EVERY_S
        self._pulse = ""
        self._stalled_for = 0.0
        self._has_read_the_recorder = False
        self._urgent = False
        self._closing = False
        self._is_connecting = False
        self._lock = threading.Lock()  # so that no connection is begun once the link is closing
        self._wake = threading.Event()
        self._rounds = 0  # those in which the store has answered
        self._last_look = 0, time.monotonic()  # the rounds and the time
        self._unanswered_for = 0.0
        self._connection: Connection | None = None
        self._answerer: pings.Answerer | None = None
        earlier = [link._thread for link in _links if link._pid == self._pid]
        self._thread: threading.Thread = threading.Thread(
            target=self._run, args=(earlier,), name="nbguard-store", daemon=True
        )
        end_links_at_exit()
        _links.add(self)
        self._thread.start()

    def offer(self, status: Callable[[], bytes]) -> None:
        """Leave a function that gives the latest status. It is called in the link's thread, if at all."""
        self._offered = status

    def note_stall(self, seconds: float) -> None:
        """Take note of how long this rank has made no progress."""
        if seconds < max(self._stalled_for, _RECORDER_S):
            self.recorded = None
            self._has_read_the_recorder = False
        self._stalled_for = seconds

    def is_lost(self) -> bool:
        """Return whether the store has stopped answering. Ask this every second or so."""
        rounds, at = self._last_look
        now = time.monotonic()
        self._last_look = self._rounds, now
        if self._rounds == rounds:
            self._unanswered_for += min(now - at, _LONGEST_STEP_S)
        else:
            self._unanswered_for = 0.0
        return self._unanswered_for >= self._patience

    @property
    def _patience(self) -> float:
        return _LOST_S if self._rounds else _LOST_S + _CONNECTING_S

    @property
    def works(self) -> bool:
        return self._pid == os.getpid() and self._thread.is_alive() and self._unanswered_for < self._patience

    def hurry(self) -> None:
        """Start a roll call of the ranks, and wait a moment in case the store has gone too."""
        self._urgent = True
        self._wake.set()
        self._thread.join(_URGENT_ROUND_S)

    def close(self, wait: float = 0) -> None:
        """Have the thread write the last status and end. Wait for that, if the store has been answering."""
        if self._pid != os.getpid():
            return
        with self._lock:
            self._closing = True
        self._wake.set()
        if wait and self.works:
            self._thread.join(wait)

    def end(self) -> None:
        """Close the link, and break off any call that the store does not answer."""
        if self._pid != os.getpid():
            return
        self.close(_AT_EXIT_S)
        deadline = time.monotonic() + _CONNECTING_S
        while self._is_in_a_constructor() and time.monotonic() < deadline:
            time.sleep(_AT_EXIT_S / 10)
        users = [(self._thread, self._connection)]
        if answerer := self._answerer:
            users.append((answerer.thread, answerer.connection))
        for thread, connection in users:
            thread.join(_AT_EXIT_S / 10)
            if connection and thread.is_alive():
                connection.cut()
                thread.join(_AT_EXIT_S)

    def _is_in_a_constructor(self) -> bool:
        answerer = self._answerer
        return self._is_connecting or bool(
            answerer and answerer.thread.is_alive() and not answerer.connection
        )

    def _run(self, earlier: list[threading.Thread]) -> None:
        """Use the store once the threads of earlier guards are done, so that a hung store holds only one."""
        for thread in earlier:
            while thread.is_alive() and not self._closing:
                thread.join(_ROUND_S)
        if self._closing:
            return
        with optional("Using the job's store"):
            address = reach(self.job)
            with self._lock:
                if self._closing:
                    return
                self._is_connecting = True
            try:
                connection = self._connection = Connection(address, self.job.store_port)
            finally:
                self._is_connecting = False
            try:
                if pings.can_answer(self.job, connection) and not self._closing:
                    self._answerer = pings.Answerer(self.job, self._life, address)
                self._exchange(connection)
            finally:
                if self._answerer:
                    self._answerer.stop(connection)
                    self._answerer.thread.join()
        self._answerer = None
        self._connection = None

    def _exchange(self, connection: Connection) -> None:
        while not connection.is_closed():
            is_last = self._closing
            if not self._write(connection, is_last) or is_last:
                return
            is_stalled = self._stalled_for >= _STALLED_S
            if self.roster:
                self.roster.read(connection, time.monotonic(), is_stalled or self._urgent, self._urgent)
                self._rounds += 1
            self._read_the_recorder()
            pause = _STALLED_ROUND_S if is_stalled else _ROUND_S
            self._wake.wait(_URGENT_ROUND_S if self._urgent else pause)
            self._wake.clear()

    def _write(self, connection: Connection, is_last: bool) -> bool:
        """Write the status if it is new. Return False if a later process has taken this rank's place."""
        offered = self._offered
        is_due = is_last or time.monotonic() - self._written_at >= _WRITE_EVERY_S
        if offered is None or offered is self._written or not is_due:
            return True
        self._written = offered
        self._written_at = time.monotonic()
        job = self.job
        before = self._pulse
        self._pulse = pulse(self._life, next(_counts), self._answerer.number if self._answerer else 0)
        connection.store.set(job.status_key(job.rank, self._life), offered())
        if is_last or not before:  # `set` waits for no answer, from a store that may be about to end
            connection.store.set(job.pulse_key(job.rank), self._pulse)
            return True
        stored = connection.store.compare_set(job.pulse_key(job.rank), before, self._pulse)
        self._rounds += 1
        if stored != self._pulse.encode() and stored.startswith(self._life.encode()):
            self._pulse = ""  # the last word of this process's earlier guard has arrived late
        return bool(stored.startswith(self._life.encode()))

    def _read_the_recorder(self) -> None:
        stalled_for = self._stalled_for
        if stalled_for >= _RECORDER_S and not self._has_read_the_recorder:
            self._has_read_the_recorder = True
            recorded = flight_recorder.read()
            if self._has_read_the_recorder:  # it is still the same stall
                self.recorded = recorded
