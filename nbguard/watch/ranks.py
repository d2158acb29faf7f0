"""Evidence of the ranks and scripts that the cell has started, from their own guards' records."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from dataclasses import replace
from pathlib import Path

import psutil

from nbguard.logs.last_words import fault_in
from nbguard.model.codec import FormatError
from nbguard.model.evidence import Death, Rank
from nbguard.probes.sources import Sources
from nbguard.record import reading
from nbguard.record.reading import Record

_EVERY_S = 0.5
_MOST = 64


class RankObserver:
    def __init__(self, folder: Path | None, sources: Sources) -> None:
        self._folder, self._sources = folder, sources
        self._began, self._read_at = time.time(), -_EVERY_S
        self._ranks: dict[Path, Rank] = {}

    @property
    def any_begun(self) -> bool:
        return self._folder is not None and os.access(self._folder, os.F_OK)

    @property
    def any_alive(self) -> bool:
        return any(rank.alive for rank in self._ranks.values())

    def observe(self, now: float, final: bool) -> tuple[Rank, ...]:
        if self._folder and (final or now - self._read_at >= _EVERY_S):
            self._read_at = now
            for folder in reading.folders(self._folder):
                if folder not in self._ranks or self._ranks[folder].alive:
                    with contextlib.suppress(FormatError), reading.explained(folder):
                        self._read(Record(folder))
        ranks = sorted(self._ranks.values(), key=lambda rank: (not rank.alive, -rank.at * (not rank.alive)))[
            :_MOST
        ]
        return tuple(sorted(ranks, key=lambda rank: (rank.place.rank or 0, rank.pid)))

    def _read(self, record: Record) -> None:
        alive = record.owner.alive  # first, so that what is read next is its last word
        if record.run.began >= self._began:
            rank = Rank(record.owner.pid, record.evidence, record.state.report, record.heartbeat, alive)
            if not alive and record.running:
                name, frames = fault_in(record.faults()) or ("", ())
                rank = replace(rank, death=Death(None, name, self._sources.frames(frames)))
            self._ranks[record.folder] = rank
        if not alive:
            shutil.rmtree(record.folder, ignore_errors=True)

    def end_all(self) -> None:
        """The cell that started them has been stopped, and they would wait for ever."""
        for folder, rank in self._ranks.items():
            with contextlib.suppress(psutil.Error, OSError, ValueError):
                if rank.alive and Record(folder).owner.alive:
                    process = psutil.Process(rank.pid)
                    for each in [*process.children(recursive=True), process]:
                        each.kill()
