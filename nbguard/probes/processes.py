"""A process's CPU and memory, and how long it has been still."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection
from dataclasses import replace

import psutil

from nbguard.model.evidence import Process
from nbguard.probes.threads import all_threads

_WATCHFUL_S, _RELAXED_S = 0.35, 2.0  # between samples
# CPU time is counted in steps of 10 to 16 ms, and idle threads that poll use a little. Activity is
# _BURST_S more than _IDLE_SHARE of a core. Both are judgement calls.
_BURST_S, _IDLE_SHARE = 0.035, 0.01
_HELPERS = (
    "multiprocessing.resource_tracker",
    "multiprocessing.forkserver",
    "torch_shm_manager",
    "nbguard.probes",
)
_MOST_CHILDREN = 64


class ProcessProbe:
    def __init__(self, pid: int, now: float, ignores: Callable[[int], bool] = lambda thread: False) -> None:
        self.pid = pid
        self._ignores = ignores
        self._marker: object = None
        self._active_at, self._sampled_at = now, now - _RELAXED_S
        self._cpu: dict[int, float] | None = None
        self._io = 0
        self._burst = self._cpu_percent = 0.0
        self._rss, self._stopped, self._name = 0, False, ""
        self._children: dict[int, ProcessProbe | None] = {}
        self._process: psutil.Process | None = None

    def observe(
        self, now: float, marker: object = None, *, watchful: bool = True, io: bool = True
    ) -> Process:
        """`marker` is anything that changes when the process makes progress."""
        if marker != self._marker:
            self._marker, self._active_at, watchful = marker, now, False
        if now - self._sampled_at >= (_WATCHFUL_S if watchful else _RELAXED_S):
            try:
                self._sample(now, io)
            except (psutil.Error, OSError):  # what cannot be measured must not count as still
                self._active_at = now
        still_for = max(0.0, self._sampled_at - self._active_at) and now - self._active_at
        return Process(self.pid, self._name, self._stopped, self._cpu_percent, self._rss, still_for)

    def _sample(self, now: float, io: bool) -> None:
        process = self._process = self._process or psutil.Process(self.pid)
        interval, self._sampled_at = now - self._sampled_at, now
        self._rss = process.memory_info().rss
        self._stopped = process.status() == psutil.STATUS_STOPPED
        try:
            cpu = {t.id: t.user_time + t.system_time for t in process.threads() if not self._ignores(t.id)}
        except psutil.AccessDenied:  # macOS
            cpu = {0: sum(process.cpu_times()[:2])}
        moved = self._io
        if io:
            with contextlib.suppress(AttributeError, psutil.AccessDenied, OSError, ValueError):
                moved = sum(process.io_counters()[:2])
        if self._cpu is not None:
            used = sum(max(0.0, seconds - self._cpu.get(thread, 0)) for thread, seconds in cpu.items())
            self._cpu_percent = round(100 * used / interval, 1)
            self._burst = max(0.0, self._burst + used - _IDLE_SHARE * interval)
            if self._burst > _BURST_S or moved != self._io:
                self._active_at, self._burst = now, 0.0
        self._cpu, self._io = cpu, moved

    def children(self, now: float, but: Collection[int] = ()) -> tuple[Process, ...]:
        """Its descendants, less `but` and theirs, and less Python's, torch's and our own helpers."""
        found: list[Process] = []
        with contextlib.suppress(psutil.Error, OSError):
            descendants = psutil.Process(self.pid).children(recursive=True)
            self._children = {p.pid: self._children[p.pid] for p in descendants if p.pid in self._children}
            for child in descendants:
                with contextlib.suppress(psutil.Error, OSError):
                    if child.pid not in but and child.ppid() not in but and len(found) < _MOST_CHILDREN:
                        found += self._observe_child(child, now)
        return tuple(found)

    def _observe_child(self, child: psutil.Process, now: float) -> list[Process]:
        if child.status() == psutil.STATUS_ZOMBIE:
            return []
        if child.pid not in self._children:
            words = child.cmdline()
            # A forkserver's children keep its command line, but only the server is our own child.
            helper = child.ppid() == self.pid and any(name in " ".join(words) for name in _HELPERS)
            probe = self._children[child.pid] = None if helper else ProcessProbe(child.pid, now)
            if probe:
                probe._name = words[0].replace("\\", "/").rpartition("/")[2] if words else ""
        if (probe := self._children[child.pid]) is None:
            return []
        process = probe.observe(now)
        return [replace(process, threads=all_threads(child.pid, (), most=16))]
