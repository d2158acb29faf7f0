"""Measure a process's CPU and memory, and how long it has been *still*: with no progress, CPU use or I/O."""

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

_WATCHFUL_S = 0.35  # between samples of a process that may be stuck
_RELAXED_S = 1.9  # between samples of any other
_JUST_NOW_S = 0.1  # a process that has made progress this recently is not stuck
# CPU time is counted in steps of 10 to 16 ms, and idle threads that poll use a little. Activity is
# _BURST_S more than _IDLE_SHARE of a core. Both are judgement calls.
_BURST_S = 0.035
_IDLE_SHARE = 0.01
ALERT_SENDER = "nbguard.outside.alert_sender"  # the module, which is one word of the sender's command line
# Parts of the command lines of Python's, torch's and our own helper processes.
_HELPERS = (
    ".resource_tracker",
    "multiprocessing.forkserver",
    "multiprocess.forkserver",
    "torch_shm_manager",
    "nbguard.companion.main",
    ALERT_SENDER,
)
_MOST_CHILDREN = 64
_POLLING_THREADS = 5  # how many are assumed to wait for the GIL, where CPU time is not known by thread


def figures(pid: int) -> tuple[float, int, bool]:
    """Return the process's CPU seconds, its resident bytes, and whether it is stopped."""
    if sys.platform == "linux":  # one read, where psutil makes three, for each worker at each look
        stat = proc.stat(pid)
        return stat.cpu, stat.rss, stat.state == "T"
    process = psutil.Process(pid)
    with process.oneshot():
        stopped = process.status() == psutil.STATUS_STOPPED
        return sum(process.cpu_times()[:2]), process.memory_info().rss, stopped


class ProcessProbe:
    """Follows one process over time.

    `ignores` says which threads' CPU time does not count. With `gil_held`, each thread is allowed the
    little CPU time that waiting for the GIL takes.
    """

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
        self._active_at = now  # its last progress, CPU use or I/O
        self._compared_at = now  # when two samples were last compared
        self._moved_at: float | None = None  # its last progress
        self._sampled_at = now - _RELAXED_S
        self._cpu: dict[int, float] | None = (
            None  # seconds by thread; None until the first sample since it moved
        )
        self._total: float | None = None  # CPU seconds of the whole process
        self._io = 0  # a count of its reads and writes
        self._bursts: dict[int, float] = {}  # CPU seconds above the idle level, by thread, or in all under 0
        self._cpu_percent = 0.0
        self._rss = 0
        self._stopped = False
        self._name = name
        self._children: dict[int, ProcessProbe | None] = {}  # None for a helper
        self._parents: dict[int, int] = {}
        self._process: psutil.Process | None = None

    def note(self, now: float, marker: object) -> None:
        """Note progress, if there is any. `marker` is anything that changes with the process's progress."""
        if marker != self._marker:
            self._marker = marker
            self._cpu = None
            self._bursts = {}
            self._active_at = now
            self._moved_at = now

    def observe(
        self, now: float, marker: object = None, *, watchful: bool = True, io: bool = True
    ) -> Process:
        self.note(now, marker)
        moving = self._moved_at is not None and now - self._moved_at < _JUST_NOW_S
        due_after = _WATCHFUL_S if watchful and not moving else _RELAXED_S
        interval = now - self._sampled_at
        if interval >= due_after:
            self._sampled_at = now
            try:
                self._read_figures(interval)
                if not moving:  # this reads a file for each thread, so it is done only when needed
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
        """Compare CPU time and I/O with the last sample, and note any activity."""
        if self._process is None:
            self._process = psutil.Process(self.pid)
        cpu = self._cpu_by_thread(self._process)
        io_count = self._io
        if io:
            with contextlib.suppress(AttributeError, psutil.AccessDenied, OSError, ValueError):
                io_count = sum(self._process.io_counters()[:2])
        if self._cpu is not None:
            used = {thread: max(0.0, seconds - self._cpu.get(thread, 0)) for thread, seconds in cpu.items()}
            self._cpu_percent = round(100 * sum(used.values()) / interval, 1)
            self._compared_at = now
            self._add_to_bursts(used, interval)
            if max(self._bursts.values(), default=0) > _BURST_S or io_count != self._io:
                self._active_at = now
                self._bursts = {}
        self._cpu = cpu
        self._io = io_count

    def _add_to_bursts(self, used: dict[int, float], interval: float) -> None:
        if not self._gil_held:
            used = {0: sum(used.values())}
            idle_share = _IDLE_SHARE
        elif 0 in used:
            idle_share = POLLING_SHARE * _POLLING_THREADS
        else:
            idle_share = POLLING_SHARE
        self._bursts = {
            thread: max(0.0, self._bursts.get(thread, 0) + seconds - idle_share * interval)
            for thread, seconds in used.items()
        }

    def _cpu_by_thread(self, process: psutil.Process) -> dict[int, float]:
        """Return the CPU seconds by thread id or, where those are not known, the total under the id 0.

        macOS shows only a process's own threads, and numbers them from 1 in place of their ids.
        """
        with contextlib.suppress(psutil.AccessDenied):
            found = process.threads()
            if [thread.id for thread in found] != list(range(1, len(found) + 1)):
                return {t.id: t.user_time + t.system_time for t in found if not self._ignores(t.id)}
        if self.pid == os.getpid():  # then this thread is the watchdog, whose work is not the cell's
            return {0: time.process_time() - time.thread_time()}
        return {0: self._total or 0.0}

    def children(self, now: float, root: int, but: Collection[int] = ()) -> tuple[Process, ...]:
        """Observe the descendants, except helpers, and except the pids in `but` and their children.

        `root` is the kernel's pid.
        """
        found: list[Process] = []
        with contextlib.suppress(psutil.Error, OSError):
            descendants = psutil.Process(self.pid).children(recursive=True)
            self._children = {p.pid: self._children[p.pid] for p in descendants if p.pid in self._children}
            self._parents = {p.pid: self._parents[p.pid] for p in descendants if p.pid in self._parents}
            for child in descendants:
                with contextlib.suppress(psutil.Error, OSError):
                    if child.pid in but or self._parent_of(child) in but:
                        continue
                    if len(found) < _MOST_CHILDREN:
                        found += self._observe_child(child, now, root)
        return tuple(found)

    def _parent_of(self, child: psutil.Process) -> int:
        """Return the parent's pid. It is cached, since on Windows each query lists every process."""
        if child.pid not in self._parents:
            self._parents[child.pid] = child.ppid()
        return self._parents[child.pid]

    def with_threads(self, now: float, root: int, marker: object = None) -> Process:
        """Observe the process and its native threads, for when its Python stacks are not known.

        If a `marker` is given, it is used in place of the I/O count.
        """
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
    """Return these pids and their descendants'.

    Asking each process for its `parents()` would be slow on Windows, where each step lists every process.
    """
    found = set(roots)
    for root in roots:
        with contextlib.suppress(psutil.Error, OSError):
            found.update(child.pid for child in psutil.Process(root).children(recursive=True))
    return found
