"""A guarded process that lives while its watchdog is silent: is it working, and where is it?"""

from __future__ import annotations

import contextlib
import threading
import time
from dataclasses import replace

from nbguard.logs.tracebacks import parse_dump
from nbguard.model.code import Thread
from nbguard.model.process import Process
from nbguard.probes import pyspy, threads
from nbguard.probes.processes import ProcessProbe
from nbguard.probes.sources import Sources
from nbguard.record import layout
from nbguard.record.reading import Record

SILENT_S = 3.0  # with no heartbeat, before a closer look begins
CONFIRM_S = 1.0  # of that look, so that a process which has just been woken gets its turn
_STILL_S = 8.0  # with no work either, so that its stack is there by the time of a warning
_LONGEST_GAP_S = 5.0  # between two readings; after a longer one, we may have been asleep ourselves
_ENOUGH_DUMPS = 200_000  # characters, so that asking again and again cannot swell the record


class FreezeProbe:
    """One spell of it. `observe` never waits: stacks are fetched on a thread."""

    def __init__(self, record: Record, now: float, sources: Sources) -> None:
        self._heartbeat = record.heartbeat
        self._began = now
        self._read_at = now
        self._sources = sources
        self._probe = ProcessProbe(record.owner.pid, now, gil_held=True)
        self._probe.observe(now, io=False)  # ZeroMQ's threads answer Jupyter all the while
        self._worked_at = record.heartbeat
        self._subject = Thread("MainThread", native_id=record.owner.pid)
        self._fetcher: threading.Thread | None = None
        self._fetched_while_still = False

    def continues(self, record: Record, now: float) -> bool:
        return record.heartbeat == self._heartbeat and now - self._read_at < _LONGEST_GAP_S

    def observe(self, record: Record, now: float) -> Process | None:
        self._read_at = now
        if now - self._began < CONFIRM_S:
            return None
        process = self._probe.observe(now, io=False)
        if process.stopped or now - process.still_for > self._began + 0.01:
            self._worked_at = now if process.stopped else now - process.still_for
        still = now - self._worked_at >= _STILL_S
        if self._fetcher is None or (still and not self._fetched_while_still):
            self._fetched_while_still = still
            self._fetcher = threading.Thread(
                target=self._fetch, args=(record, still), name="nbguard-stacks", daemon=True
            )
            self._fetcher.start()
        subject = replace(threads.with_wait(process.pid, self._subject), role="subject")
        return replace(process, still_for=now - self._worked_at, threads=(subject,))

    def await_stacks(self) -> None:
        if self._fetcher:
            self._fetcher.join()

    def _fetch(self, record: Record, still: bool) -> None:
        pid = record.owner.pid
        number = record.counters[layout.STACK_SIGNAL]
        found = None
        with contextlib.suppress(pyspy.Unavailable):
            found = next((t for t in pyspy.dump(pid) if t.holds_gil and t.frames), None)
        with contextlib.suppress(OSError, ValueError):
            # faulthandler reads frames with no lock, which is safe only while nothing runs.
            if found is None and still and number and record.owner_lives:
                if len(record.faults()) < _ENOUGH_DUMPS:
                    threads.signal_through(pid, record.counters[layout.WATCHDOG_THREAD], number)
                    time.sleep(0.3)
                dump = parse_dump(record.faults())
                found = replace(self._subject, frames=dump[-1][1]) if dump else None
            if found:
                self._subject = replace(found, frames=self._sources.frames(found.frames))
