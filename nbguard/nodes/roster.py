"""What a reading rank knows of the others.

Each rank keeps two keys. Its *pulse* is a few bytes that change with each new status. All pulses are read in
each round. Statuses cost far more to decode, so they are all read only while the reader has nothing else to
do. No clock but the reader's is used.
"""

from __future__ import annotations

import re
import time
from dataclasses import dataclass, replace

from nbguard.model.codec import FormatError, NewerFormat
from nbguard.model.evidence import Rank
from nbguard.model.ranks import SILENT_S, Ping
from nbguard.nodes import pings, status
from nbguard.nodes.connection import Connection
from nbguard.nodes.job import Job

_PULSE = re.compile(rb"(\d{1,9}-[0-9a-f]{8}) \d{1,12} (\d{1,12})")
_MOST_PULSE_BYTES = 64
_STATUSES_WHILE_BUSY = 8  # in each round
_PINGS_IN_A_ROUND = 128
_LONGEST_STEP_S = 2.5  # after a longer gap between rounds, the reader or the store was held up
_CATCH_UP_S = 2.0  # after such a gap, a status may be one that was written before it
_ANSWER_S = 3.0  # a ping that has waited this long has had no answer
_URGENT_S = 0.7  # stands for both that and SILENT_S, once a connection to some rank has broken


def pulse(life: str, count: int, ping: int) -> str:
    return f"{life} {count} {ping}"


@dataclass
class _Entry:
    """One other rank. The times are on the roster's clock, unless they say otherwise."""

    number: int
    pulse: bytes = b""
    life: str = ""
    ping: int = 0  # the number of the ping that it waits for
    has_changed: bool = False  # until then, its keys may be left over from before a restart
    changed_at: float = 0
    heard_at: float = 0  # the same moment, on the monotonic clock
    pinged_at: float | None = None
    answer: Ping = ""
    rank: Rank | None = None
    read_pulse: bytes = b""  # the pulse that `rank` goes with
    current_at: float = 0  # when that pulse was first seen, on the monotonic clock


class Roster:
    """Only the link's thread calls `read`. Any thread may call `ranks`."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._entries = [_Entry(number) for number in range(job.world) if number != job.rank]
        self._keys = [job.pulse_key(entry.number) for entry in self._entries]
        self._clock = 0.0  # it runs only while the store answers, and while this process runs
        self._read_at: float | None = None
        self._caught_up_at = 0.0
        self.has_newer_format = False

    def read(self, connection: Connection, now: float, in_full: bool, urgent: bool = False) -> None:
        """Do one round. `now` is the monotonic time at its start."""
        if self._read_at is None:
            connection.reserve(self._keys)
        pulses = connection.read(self._keys, _MOST_PULSE_BYTES)
        self._advance(now)
        for entry, value in zip(self._entries, pulses, strict=True):
            if value != entry.pulse:
                self._note_pulse(entry, value, now)
        if self._clock >= self._caught_up_at or urgent:
            self._read_statuses(connection, in_full)
        if in_full:
            self._ping(connection, urgent)

    def _advance(self, now: float) -> None:
        gap = 0.0 if self._read_at is None else now - self._read_at
        self._read_at = now
        if gap <= _LONGEST_STEP_S:
            self._clock += gap
        else:
            self._caught_up_at = self._clock + _CATCH_UP_S

    def _note_pulse(self, entry: _Entry, value: bytes, now: float) -> None:
        match = _PULSE.fullmatch(value)
        life = match[1].decode() if match else ""
        if life != entry.life:
            entry.rank = None
        is_the_first_round = not self._clock
        entry.has_changed = bool(match) and not is_the_first_round
        entry.pulse = value
        entry.life = life
        entry.ping = int(match[2]) if match else 0
        entry.changed_at = self._clock
        entry.heard_at = now
        entry.pinged_at = None
        entry.answer = ""

    def _read_statuses(self, connection: Connection, in_full: bool) -> None:
        due = [entry for entry in self._entries if entry.has_changed and entry.read_pulse != entry.pulse]
        if not in_full:
            due = sorted(due, key=lambda entry: entry.current_at)[:_STATUSES_WHILE_BUSY]
        keys = [self._job.status_key(entry.number, entry.life) for entry in due]
        for entry, data in zip(due, connection.read(keys, status.MOST_BYTES), strict=True):
            entry.rank = self._decoded(entry.number, data)
            entry.read_pulse = entry.pulse
            entry.current_at = entry.heard_at

    def _decoded(self, number: int, data: bytes) -> Rank | None:
        try:
            found = status.loads(data)
        except FormatError as error:
            self.has_newer_format |= isinstance(error, NewerFormat)
            return None
        if found.rank != number:
            return None
        job = self._job
        return status.as_rank(found, job.world, nearby=(found.host, found.node) == (job.host, job.node))

    def _ping(self, connection: Connection, urgent: bool) -> None:
        """Ping the ranks that have fallen silent, and look for the answers to earlier pings."""
        silence = _URGENT_S if urgent else SILENT_S
        patience = _URGENT_S if urgent else _ANSWER_S
        due = []
        for entry in self._entries:
            runs = entry.rank is not None and entry.rank.report.state == "running"
            if (
                runs
                and entry.ping
                and entry.answer != "answered"
                and self._clock - entry.changed_at >= silence
            ):
                due.append(entry)
        due.sort(key=lambda entry: entry.answer == "unanswered")
        for entry in due[:_PINGS_IN_A_ROUND]:
            key = self._job.ping_key(entry.number, entry.life, entry.ping)
            if entry.pinged_at is None:
                pings.send(connection, key)
                entry.pinged_at = self._clock
            elif pings.is_answered(connection, key):
                entry.answer = "answered"
            elif self._clock - entry.pinged_at >= patience:
                entry.answer = "unanswered"

    def ranks(self, now: float) -> tuple[Rank, ...]:
        """Return the ranks that have been heard from, in order."""
        unix_time = time.time()
        found = []
        for entry in self._entries:
            rank = entry.rank
            if rank is None or rank.remote is None:
                continue
            remote = rank.remote
            silent_for = self._clock - entry.changed_at
            if rank.report.state == "running" and (silent_for >= SILENT_S or entry.answer):
                remote = replace(remote, silent_for=silent_for, ping=entry.answer)
            age = now - entry.current_at
            found.append(replace(rank, at=unix_time - age, age=age, remote=remote))
        return tuple(found)
