"""A process's CPU and memory, and how long it has been still."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable, Collection
from dataclasses import replace

import psutil

from nbguard.model.process import Process
from nbguard.probes import proc
from nbguard.probes.threads import POLLING_SHARE, all_threads, may_have_alarm

_WATCHFUL_S = 0.35
_RELAXED_S = 1.9  # between samples
_JUST_NOW_S = 0.1
# CPU time is counted in steps of 10 to 16 ms, and idle threads that poll use a little. Activity is
# _BURST_S more than _IDLE_SHARE of a core. Both are judgement calls.
_BURST_S = 0.035
_IDLE_SHARE = 0.01
_HELPERS = (
    ".resource_tracker",
    "multiprocessing.forkserver",
    "multiprocess.forkserver",
    "torch_shm_manager",
    "nbguard.companion.main",
)
_MOST_CHILDREN = 64
_POLLING_THREADS = 5  # of a frozen kernel, where they cannot be told apart


def figures(pid: int) -> tuple[float, int, bool]:
    """Its seconds of CPU, its resident bytes, and whether it is stopped."""
    if sys.platform == "linux":  # one read, where psutil makes three, for each worker at each look
        stat = proc.stat(pid)
        return stat.cpu, stat.rss, stat.state == "T"
    process = psutil.Process(pid)
    with process.oneshot():
        stopped = process.status() == psutil.STATUS_STOPPED
        return sum(process.cpu_times()[:2]), process.memory_info().rss, stopped


class ProcessProbe:
    def __init__(
        self,
        pid: int,
        now: float,
        ignores: Callable[[int], bool] = lambda thread: False,
        *,
        gil_held: bool = False,
        name: str = "",
    ) -> None:
        self.pid = pid
        self._ignores = ignores
        self._gil_held = gil_held
        self._marker: object = None
        self._active_at = self._compared_at = now
        self._moved_at: float | None = None
        self._sampled_at = now - _RELAXED_S
        self._cpu: dict[int, float] | None = None  # by thread; None until the first sample since it moved
        self._total: float | None = None
        self._io = 0
        self._bursts: dict[int, float] = {}
        self._cpu_percent = 0.0
        self._rss = 0
        self._stopped = False
        self._name = name
        self._children: dict[int, ProcessProbe | None] = {}
        self._parents: dict[int, int] = {}
        self._process: psutil.Process | None = None

    def note(self, now: float, marker: object) -> None:
        """`marker` is anything that changes when the process makes progress."""
        if marker != self._marker:
            self._marker = marker
            self._cpu = None
            self._bursts = {}
            self._active_at = self._moved_at = now

    def observe(
        self, now: float, marker: object = None, *, watchful: bool = True, io: bool = True
    ) -> Process:
        self.note(now, marker)
        moving = self._moved_at is not None and now - self._moved_at < _JUST_NOW_S
        if now - self._sampled_at >= (_WATCHFUL_S if watchful and not moving else _RELAXED_S):
            interval = now - self._sampled_at
            self._sampled_at = now
            try:
                self._read_figures(interval)
                if not moving:  # else it needs no proof of life, which takes a file for each thread
                    self._seek_activity(now, interval, io)
            except (psutil.Error, OSError):  # what cannot be measured must not count as still
                self._active_at = now
        still_for = now - self._active_at if self._compared_at > self._active_at else 0.0
        return Process(self.pid, self._name, self._stopped, self._cpu_percent, self._rss, still_for)

    def _read_figures(self, interval: float) -> None:
        total, self._rss, self._stopped = figures(self.pid)
        if self._total is not None:
            self._cpu_percent = round(100 * max(0.0, total - self._total) / interval, 1)
        self._total = total

    def _seek_activity(self, now: float, interval: float, io: bool) -> None:
        process = self._process = self._process or psutil.Process(self.pid)
        cpu = self._cpu_by_thread(process)
        polling = POLLING_SHARE
        if 0 in cpu:
            polling *= _POLLING_THREADS
        moved = self._io
        if io:
            with contextlib.suppress(AttributeError, psutil.AccessDenied, OSError, ValueError):
                moved = sum(process.io_counters()[:2])
        if self._cpu is not None:
            used = {thread: max(0.0, seconds - self._cpu.get(thread, 0)) for thread, seconds in cpu.items()}
            self._cpu_percent = round(100 * sum(used.values()) / interval, 1)
            self._compared_at = now
            used, idle = (used, polling) if self._gil_held else ({0: sum(used.values())}, _IDLE_SHARE)
            self._bursts = {
                key: max(0.0, self._bursts.get(key, 0) + seconds - idle * interval)
                for key, seconds in used.items()
            }
            if max(self._bursts.values(), default=0) > _BURST_S or moved != self._io:
                self._active_at = now
                self._bursts = {}
        self._cpu = cpu
        self._io = moved

    def _cpu_by_thread(self, process: psutil.Process) -> dict[int, float]:
        """macOS shows only a process's own threads, and numbers them from 1. The total then stands at 0."""
        with contextlib.suppress(psutil.AccessDenied):
            found = process.threads()
            if [thread.id for thread in found] != list(range(1, len(found) + 1)):
                return {t.id: t.user_time + t.system_time for t in found if not self._ignores(t.id)}
        own = self.pid == os.getpid()  # then this is the watchdog, whose work is not the cell's
        return {0: time.process_time() - time.thread_time() if own else self._total or 0.0}

    def children(self, now: float, root: int, but: Collection[int] = ()) -> tuple[Process, ...]:
        """Its descendants, less `but` and theirs, and less Python's, torch's and our own helpers.

        `root` is the kernel's pid.
        """
        found: list[Process] = []
        with contextlib.suppress(psutil.Error, OSError):
            descendants = psutil.Process(self.pid).children(recursive=True)
            self._children = {p.pid: self._children[p.pid] for p in descendants if p.pid in self._children}
            self._parents = {p.pid: self._parents[p.pid] for p in descendants if p.pid in self._parents}
            for child in descendants:
                with contextlib.suppress(psutil.Error, OSError):
                    if (
                        child.pid not in but
                        and self._parent_of(child) not in but
                        and len(found) < _MOST_CHILDREN
                    ):
                        found += self._observe_child(child, now, root)
        return tuple(found)

    def _parent_of(self, child: psutil.Process) -> int:
        """On Windows, each such question takes a snapshot of every process."""
        if child.pid not in self._parents:
            self._parents[child.pid] = child.ppid()
        return self._parents[child.pid]

    def with_threads(self, now: float, root: int, marker: object = None) -> Process:
        """For a process whose Python stacks are not known. A `marker` stands in for its I/O."""
        process = self.observe(now, marker, io=marker is None)
        found = all_threads(self.pid, (), root, most=16)
        return replace(process, threads=found, expects_signal=may_have_alarm(self.pid))

    def _observe_child(self, child: psutil.Process, now: float, root: int) -> list[Process]:
        if sys.platform != "win32" and child.status() == psutil.STATUS_ZOMBIE:
            return []
        if child.pid not in self._children:
            words = child.cmdline()
            # A forkserver's children keep its command line, but only the server is our own child.
            helper = self._parent_of(child) == self.pid and any(name in " ".join(words) for name in _HELPERS)
            name = words[0].replace("\\", "/").rpartition("/")[2] if words else ""
            self._children[child.pid] = None if helper else ProcessProbe(child.pid, now, name=name)
        probe = self._children[child.pid]
        return [probe.with_threads(now, root)] if probe else []


def family(*roots: int) -> set[int]:
    """Those processes and their descendants. On Windows, `parents()` would take a snapshot for each step."""
    found = set(roots)
    for root in roots:
        with contextlib.suppress(psutil.Error, OSError):
            found.update(child.pid for child in psutil.Process(root).children(recursive=True))
    return found
