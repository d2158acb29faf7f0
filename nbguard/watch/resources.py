"""Evidence of the host: gauges with their history, and who is using them up."""

from __future__ import annotations

import collections
import functools
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from types import FrameType

from nbguard.loader import variables
from nbguard.model.evidence import Gauge, Holder, Host, Loader, Reading, Resource
from nbguard.model.gpu import Gpu
from nbguard.probes import host
from nbguard.probes.memory import MemoryProbe
from nbguard.watch.loaders import Scene

_MEMORY_EVERY_S = 0.9
_FAR = 0.25  # of a limit; below where any forecast begins
_NEAR, _BRISK = 0.55, 0.005  # of a limit: memory in use; any growth between two readings
_KEPT = 48  # readings of each gauge
_FEWEST_APART = 2  # batches between two readings that are kept


class _Series:
    """A gauge's readings. As a run goes on they are kept further apart, to see past short bursts."""

    def __init__(self) -> None:
        self.readings: collections.deque[Reading] = collections.deque(maxlen=_KEPT)

    def add(self, reading: Reading) -> None:
        last = self.readings[-1] if self.readings else None
        apart = min(5.0, reading.at / (2 * _KEPT))
        if last is None or (
            reading.batches - last.batches >= _FEWEST_APART and reading.at - last.at >= apart
        ):
            self.readings.append(reading)


_memory_probe = functools.lru_cache(maxsize=1)(MemoryProbe)  # finding the cgroup is most of a guard's start


class HostObserver:
    def __init__(self, scene: Scene, system_root: Path) -> None:
        self._scene = scene
        self._memory = _memory_probe(system_root)
        self.kills_before = self._memory.oom_kills() or 0
        self._series: dict[tuple[Resource, str], _Series] = collections.defaultdict(_Series)
        self._gauges: dict[tuple[Resource, str], Gauge] = {}
        self._ours = _Series()
        self._slow_at = -_MEMORY_EVERY_S
        self._fullest_worker = 0
        self._memory_moves = self._quick_ones_move = False
        self._peaks: dict[Resource, int] = {}
        self._searched_at: float | None = None
        self._holders: tuple[Holder, ...] = ()
        self._files: tuple[str, ...] = ()

    @property
    def moves(self) -> bool:
        """Whether a gauge is rising, so that a forecast may soon need close readings."""
        return self._memory_moves or self._quick_ones_move

    def glance(self, now: float, batches: int) -> bool:
        """Read the two that can fill within a second. True while both are far from their limits."""
        far, self._quick_ones_move = True, False
        quick: tuple[tuple[Resource, str, tuple[int, int] | None], ...] = (
            ("descriptors", "the kernel", host.descriptors(os.getpid())),
            ("shm", "", host.shared_memory()),
        )
        for resource, scope, reading in quick:
            if reading:
                self._read(resource, scope, reading, now, batches)
                (used, limit), peak = reading, self._peaks.get(resource, 0)
                self._peaks[resource] = max(peak, used)
                self._quick_ones_move |= used - peak > _BRISK * limit
                far &= used < _FAR * limit
        return far

    def observe(
        self, now: float, batches: int, loaders: tuple[Loader, ...], kernel_rss: int, final: bool
    ) -> Host:
        workers = [worker for loader in loaders for worker in loader.workers if not worker.ended]
        self.glance(now, batches)
        if final or now - self._slow_at >= _MEMORY_EVERY_S:
            self._slow_at = now
            counts = [
                (count, w.process.pid)
                for w in workers
                if w.process.pid and (count := host.descriptors(w.process.pid))
            ]
            if counts:
                count, self._fullest_worker = max(counts)
                self._read("descriptors", "a worker", count, now, batches)
            self._ours.add(Reading(now, batches, kernel_rss + sum(worker.process.rss for worker in workers)))
            used, limit, scope = self._memory.read()
            before = self._gauges.get(("memory", ""))
            growth = used - before.used if before else limit
            self._memory_moves = growth > _BRISK * limit or (growth > 0 and used > _NEAR * limit)
            self._read("memory", scope, (used, limit), now, batches)
        died = any(worker.death for loader in loaders for worker in loader.workers)
        kills = (self._memory.oom_kills() or 0) - self.kills_before if died else 0
        return self.with_cause(Host(tuple(self._gauges.values()), kills))

    def add_gpu(self, now: float, batches: int, gpu: Gpu, allocated: int, reserved: int) -> None:
        """torch's cache fills any GPU in time, so this gauges live tensors against what torch could get."""
        if gpu.memory_total and gpu.memory_used is not None:
            room = max(1, reserved + gpu.memory_total - gpu.memory_used)
            self._read("gpu", f"GPU {gpu.index}", (allocated, room), now, batches)

    def _read(
        self, resource: Resource, scope: str, reading: tuple[int, int] | None, now: float, batches: int
    ) -> None:
        if reading is None:
            return
        key = resource, "" if resource == "memory" else scope
        series = self._series[key]
        series.add(Reading(now, batches, reading[0]))
        history, ours = tuple(series.readings), True
        if resource == "memory":  # another program's growth is not this cell's to answer for
            own = self._ours.readings
            ours = own[-1].used - own[0].used >= (history[-1].used - history[0].used) / 3
        self._gauges[key] = Gauge(resource, *reading, history, scope, ours, now)

    def needs_search(self, now: float) -> bool:
        return self._searched_at is None or now - self._searched_at > 30

    def find_cause(self, now: float, frames: Sequence[FrameType]) -> None:
        """Search the user's variables, now that a limit is near. The frames are this thread's own."""
        self._searched_at = now
        candidates = variables.variables(self._scene.namespace, frames)
        files = dict.fromkeys(frame.f_code.co_filename for frame in reversed(frames))
        holders = tuple(
            replace(holder, line=holder.line and self._scene.sources.frame(holder.line))
            for holder in variables.find_holders(candidates, files)
        )
        self._holders, self._files = holders or self._holders, self._open_files() or self._files

    def with_cause(self, host: Host) -> Host:
        return replace(host, holders=self._holders, open_files=self._files)

    def _open_files(self) -> tuple[str, ...]:
        for pid in (os.getpid(), self._fullest_worker):
            paths, count = host.ordinary_files(pid), host.descriptors(pid) if pid else None
            if count and len(paths) > count[0] / 2:
                return tuple(path for path, _ in collections.Counter(reversed(paths)).most_common(3))
        return ()
