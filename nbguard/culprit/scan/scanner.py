"""Try every sample of a dataset in worker processes, and go on past one that crashes or hangs."""

from __future__ import annotations

import collections
import contextlib
import os
import re
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from typing import Any

from nbguard.agent import shapes
from nbguard.culprit import records
from nbguard.culprit.scan import worker
from nbguard.culprit.scan.worker import FINISHED, STARTING
from nbguard.loader.recent import Source
from nbguard.loader.shipping import Shipment, in_a_notebook
from nbguard.model.exits import signal_name
from nbguard.model.samples import ScanGroup, ScanResult

HANG_S = 10.0
_TIMES_USUAL = 50
_START_S = 120.0
_MOST_LISTED = 1000
_MOST_CAUSES = 32
_HOPELESS = 16


class _Lane:
    """A worker's share: every so-manieth sample."""

    def __init__(self, source: Source, context: Any, indices: range) -> None:
        self.indices = indices
        self.index = STARTING
        self.since = time.monotonic()
        self.place = context.RawArray("q", [STARTING])
        self.file = context.RawArray("c", 1024)
        self.pipe, theirs = context.Pipe(duplex=False)
        forked = context.get_start_method() == "fork"
        arguments = source, indices, self.place, self.file, theirs, forked
        self.process = context.Process(target=worker.work, args=arguments, daemon=True)
        with theirs, Shipment().open() if not forked and in_a_notebook() else contextlib.nullcontext():
            self.process.start()

    @property
    def done(self) -> int:
        index = self.place[0]
        if index == STARTING:
            return 0
        if index == FINISHED:
            return len(self.indices)
        return self.indices.index(index)

    def end(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


class Scanner:
    def __init__(self, source: Source, workers: int, context: Any, hang_s: float | None) -> None:
        self._source = source
        self._workers = workers
        self._hang_s = hang_s
        self._context = context
        self._total = len(source.dataset)
        self._lanes: list[_Lane] = []
        self._past = self._lost = 0  # samples of lanes that have ended; how many of those ended one
        self._began = time.monotonic()
        self._trouble = ""
        self._groups: dict[tuple[Any, str], tuple[str, list[tuple[int, str]]]] = {}
        self._counts: collections.Counter[tuple[Any, Any]] = collections.Counter()
        self._forms: dict[str, dict[Any, list[tuple[int, str]]]] = collections.defaultdict(dict)

    @property
    def done(self) -> int:
        return self._past + sum(lane.done for lane in self._lanes)

    @property
    def errors(self) -> list[str]:
        """The first line of each kind that has been raised so far."""
        return [self._trouble, *(cause for (kind, _), (cause, _) in self._groups.items() if kind == "raises")]

    def run(self, on_progress: Callable[[], None], is_enough: Callable[[], bool]) -> None:
        try:
            for first in range(min(self._workers, self._total)):
                self._lanes.append(
                    _Lane(self._source, self._context, range(first, self._total, self._workers))
                )
            while self._lanes and not self._trouble and not is_enough():
                wait([lane.pipe for lane in self._lanes], 0.2)
                for lane in list(self._lanes):
                    self._tend(lane)
                on_progress()
        finally:
            for lane in self._lanes:
                lane.end()

    def _tend(self, lane: _Lane) -> None:
        alive = lane.process.is_alive()
        now = time.monotonic()
        try:
            while lane.pipe.poll() and (not alive or time.monotonic() - now < 0.2):
                self._take(*lane.pipe.recv())
        except (EOFError, OSError):
            lane.process.join()
            alive = False
        if (index := lane.place[0]) != lane.index:
            lane.index = index
            lane.since = now
        usual = 0.0  # seconds for one sample
        if self.done >= 8:
            usual = (now - self._began) * self._workers / self.done
        limit = (
            _START_S
            if index == STARTING
            else self._hang_s or max(HANG_S, min(_START_S, _TIMES_USUAL * usual))
        )
        if alive and now - lane.since < limit:
            return
        how = signal_name(lane.process.exitcode) or f"exit code {lane.process.exitcode}"
        lane.end()
        self._lanes.remove(lane)
        self._past += lane.done + (index >= 0)
        if index == STARTING:
            self._trouble = self._trouble or (
                "a worker did not start" if alive else f"a worker ended with {how} as it started"
            )
        elif index != FINISHED:
            file = os.fsdecode(lane.file.value) or records.listed_file(self._source.dataset, index)
            self._take(*(("hangs", "no answer in time") if alive else ("crashes", how)), index, file)
            self._go_on(lane.indices[lane.indices.index(index) + 1 :])

    def _go_on(self, rest: range) -> None:
        self._lost += 1
        if self._lost >= _HOPELESS and self._lost * 2 > self.done:
            self._trouble = "most samples crash or hang, so the code is wrong"
        elif rest:
            self._lanes.append(_Lane(self._source, self._context, rest))

    def _take(self, kind: str, *facts: Any) -> None:
        if kind == "trouble":
            self._trouble = facts[0]
        elif kind == "forms":
            self._counts.update(facts[1])
            for path, form, index, file in facts[0]:
                if len(named := self._forms[path].setdefault(form, [])) < _MOST_LISTED:
                    named.append((index, file))
        else:
            cause, index, file = facts
            # Messages that differ only in a name or a number are one cause.
            key = kind, re.sub(r"'[^']*'|\d+", "", cause.replace(file, "")) if kind == "raises" else cause
            if key not in self._groups and len(self._groups) >= _MOST_CAUSES:
                key = kind, ""
                cause = "other causes"
            self._counts[key] += 1
            if len(named := self._groups.setdefault(key, (cause, []))[1]) < _MOST_LISTED:
                named.append((index, file))

    def result(self) -> ScanResult:
        groups = [
            ScanGroup(key[0], cause, self._counts[key], tuple(sorted(named)))
            for key, (cause, named) in self._groups.items()
        ]
        varying: list[str] = []
        odd: set[int] = set()
        loaded = sum(self._counts["sample", form] for form in self._forms["sample"])
        for path, forms in self._forms.items():
            usual = max(forms, key=lambda form: self._counts[path, form], default="")
            if usual == "varying" or self._counts[path, usual] * 3 < loaded * 2:
                is_inside_another = any(path.startswith(each) for each in varying)
                if len(forms) > 1 and not is_inside_another:
                    varying.append(path)
                continue
            for form, named in forms.items():
                if form != usual and (fresh := sorted(each for each in named if each[0] not in odd)):
                    count = self._counts[path, form] - (len(named) - len(fresh))
                    groups.append(
                        ScanGroup("differs", shapes.contrast(path, form, usual), count, tuple(fresh))
                    )
                    odd.update(index for index, _ in fresh)
        seconds = time.monotonic() - self._began
        return ScanResult(self._total, self.done, seconds, tuple(groups), tuple(varying), self._trouble)
