"""Evidence of the ranks and scripts that the cell has started, from their own guards' records."""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import replace
from pathlib import Path

import psutil

from nbguard.logs.last_words import fault_in
from nbguard.model import codec
from nbguard.model.codec import FormatError
from nbguard.model.evidence import Death, Evidence, Freeze, Rank
from nbguard.model.report import LoaderStatus, Report
from nbguard.probes.silence import SILENT_S, Silence
from nbguard.probes.sources import Sources
from nbguard.record import layout, reading
from nbguard.record.files import read_json
from nbguard.record.flight import discard
from nbguard.record.reading import Record
from nbguard.rules import waits

_EVERY_S = 0.5
_MOST = 64


def _as_far_as_it_got(record: Record) -> Report:
    """Its last report is out of date, but its pulse has the exact batch."""
    report, pulse = record.state.report, record.pulse
    last = LoaderStatus(0, "", "", pulse[layout.EPOCH], pulse[layout.BATCH], pulse[layout.TOTAL] or None)
    return replace(report, loaders=(last,) if last.epoch else ())


class RankObserver:
    def __init__(self, folder: Path | None, sources: Sources) -> None:
        self._folder, self._sources = folder, sources
        self._began, self._read_at = time.time(), -_EVERY_S
        self._ranks: dict[Path, Rank] = {}
        self._silences: dict[Path, Silence] = {}
        self._ended: set[Path] = set()  # by us, so their deaths are no news

    @property
    def any_begun(self) -> bool:
        return self._folder is not None and os.access(self._folder, os.F_OK)

    @property
    def any_alive(self) -> bool:
        return any(rank.alive for rank in self._ranks.values())

    @property
    def any_blocked(self) -> bool:
        """While another waits in a collective. It then matters what the cell itself is doing."""
        living = [rank for rank in self._ranks.values() if rank.alive]
        return any(rank.place.collective for rank in living) and any(
            waits.is_blocked(rank.evidence.kernel) for rank in living if not rank.place.collective
        )

    def observe(self, now: float, final: bool) -> tuple[Rank, ...]:
        if self._folder and (final or now - self._read_at >= _EVERY_S):
            self._read_at = now
            for folder in reading.folders(self._folder):
                if folder not in self._ranks or self._ranks[folder].alive:
                    with contextlib.suppress(FormatError), reading.explained(folder):
                        self._read(Record(folder))
            self._drop_superseded()
            self._read_exits(self._folder)
        ranks = sorted(self._ranks.values(), key=lambda rank: (not rank.alive, -rank.at))
        aged = (replace(rank, age=time.time() - rank.at) for rank in ranks[:_MOST])
        return tuple(sorted(aged, key=lambda rank: (rank.place.rank or 0, rank.pid)))

    def _read(self, record: Record) -> None:
        alive = record.owner.alive  # first, so that what is read next is its last word
        if record.run.began >= self._began:
            evidence = self._while_silent(record) if alive and record.running else None
            evidence, report = evidence or record.evidence, record.state.report
            rank = Rank(record.owner.pid, evidence, report, record.heartbeat, alive, began=record.run.began)
            if not alive and record.folder in self._ended:
                rank = replace(rank, report=replace(report, state="interrupted", findings=()))
            elif not alive and record.running:
                name, frames = fault_in(record.faults()) or ("", ())
                rank = replace(rank, death=Death(None, name, self._sources.frames(frames)))
            if rank.death or evidence.freeze:
                rank = replace(rank, report=_as_far_as_it_got(record))
            self._ranks[record.folder] = rank
        if not alive:
            discard(record.folder)

    def _read_exits(self, within: Path) -> None:
        for folder, rank in self._ranks.items():
            path = within / layout.EXIT.format(pid=rank.pid)
            with contextlib.suppress(FormatError, OSError):
                failed = not rank.alive and folder not in self._ended
                if failed and rank.exit_code is None and (end := read_json(path)):
                    self._ranks[folder] = replace(rank, exit_code=codec.decode(reading.End, end).exit_code)
                    path.unlink()

    def _drop_superseded(self) -> None:
        """A script may enter one guard after another."""
        latest = {rank.pid: rank for rank in sorted(self._ranks.values(), key=lambda rank: rank.began)}
        for folder, rank in list(self._ranks.items()):
            if rank is not latest[rank.pid]:
                del self._ranks[folder]
                discard(folder)

    def _while_silent(self, record: Record) -> Evidence | None:
        """A rank that is stopped, or whose GIL is held, cannot say so, and its record is out of date."""
        now, spell = time.time(), self._silences.pop(record.folder, None)
        if now - record.heartbeat < SILENT_S:
            return None
        if not (spell and spell.continues(record, now)):
            spell = Silence(record, now, self._sources)
        self._silences[record.folder] = spell
        if (process := spell.observe(record, now)) is None:
            return None
        last = record.evidence
        place = last.place and replace(last.place, collective=None)
        return replace(last, kernel=process, place=place, freeze=Freeze(now - record.heartbeat))

    def end(self, awaited: set[int], every_rank: bool) -> None:
        """Kill the `awaited` processes' ranks and scripts, which would otherwise wait for ever."""
        doomed: list[psutil.Process] = []
        for folder in reading.folders(self._folder) if self._folder else ():
            with contextlib.suppress(psutil.Error, OSError, ValueError):
                owner, rank = Record(folder).owner, self._ranks.get(folder)
                process = psutil.Process(owner.pid)
                in_job = every_rank and rank is not None and rank.place.rank is not None
                if owner.alive and (in_job or awaited & {each.pid for each in (process, *process.parents())}):
                    self._ended.add(folder)
                    doomed += [*process.children(recursive=True), process]
        for process in doomed:
            with contextlib.suppress(psutil.Error, OSError):
                process.kill()
