"""Evidence of the machine's resources, and of the variables that use them up.

A gauge is the use and the limit of one resource, such as memory or file descriptors, with its history.
"""

from __future__ import annotations

import collections
import os
from dataclasses import replace

from nbguard.gather.cell_thread import CellObserver
from nbguard.gather.gpus import GpuObserver
from nbguard.gather.loaders import LoadersObserver
from nbguard.gather.observer import Moment, Observer, Poll
from nbguard.gather.ranks import RankObserver
from nbguard.gather.worker_groups import WorkerGroupObserver
from nbguard.loader import variables
from nbguard.model.evidence import (
    Evidence,
    Gauge,
    Holder,
    Host,
    Loader,
    MemoryShares,
    Reading,
    Resource,
    Worker,
)
from nbguard.model.gpu import GpuState
from nbguard.model.report import Finding
from nbguard.model.traits import Trait
from nbguard.probes import host
from nbguard.probes.footprint import Footprint
from nbguard.probes.memory import memory_probe
from nbguard.run.scene import Scene, user_frames

_MEMORY_EVERY_S = 0.9
# These three are shares of a limit.
_FAR = 0.25  # below where any forecast begins
_NEAR = 0.55  # from here on, any growth of memory is followed closely
_BRISK = 0.005  # growth between two readings that is always followed closely
_SEARCH_S = 0.5  # to wait for the search for holders; after that, the next assessment has its answer
_SEARCH_EVERY_S = 30.0
_KEPT = 48  # readings of each gauge
_RECENT_SHARES = 4  # readings; a kill frees memory, so the very last one may be too late
_FEWEST_APART = 2  # batches between two readings that are kept


class _Series:
    """A gauge's readings. As a run goes on, they are kept further apart, to see past short bursts."""

    def __init__(self) -> None:
        self.readings: collections.deque[Reading] = collections.deque(maxlen=_KEPT)

    def add(self, reading: Reading) -> None:
        if self.readings:
            last = self.readings[-1]
            seconds_apart = min(5.0, reading.at / (2 * _KEPT))
            if reading.batches - last.batches < _FEWEST_APART or reading.at - last.at < seconds_apart:
                return
        self.readings.append(reading)


def _memory_of_children(evidence: Evidence) -> dict[int, int]:
    """Return the resident bytes of each worker and rank, by pid."""
    processes = []
    for loader in evidence.loaders:
        processes += [worker.process for worker in loader.workers if not worker.ended]
    for group in evidence.waits.worker_groups:
        processes += [worker.process for worker in group.workers if not worker.death]
    resident = {process.pid: process.rss for process in processes if process.pid}
    for rank in evidence.distributed.ranks:
        if rank.alive:
            resident[rank.pid] = rank.evidence.kernel.rss
            resident |= _memory_of_children(rank.evidence)
    return resident


class HostObserver(Observer):
    name = "host observer"
    needs = (CellObserver, GpuObserver, LoadersObserver, RankObserver, WorkerGroupObserver)
    in_every_cell = True

    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._memory = memory_probe(scene.context.system_root)
        self._series: dict[tuple[Resource, str], _Series] = collections.defaultdict(_Series)
        self._gauges: dict[tuple[Resource, str], Gauge] = {}
        self._ours = _Series()  # the memory of this kernel and its children
        self._footprint = Footprint()
        self._held = 0  # the latest such figure
        self._shares: collections.deque[MemoryShares] = collections.deque(maxlen=_RECENT_SHARES)
        self._slow_at = -_MEMORY_EVERY_S  # when the costly readings were last taken
        self._fullest_worker = 0  # the pid of the one with the most open files
        self._memory_moves = False
        self._peaks: dict[Resource, int] = {}
        self._searched_at = -_SEARCH_EVERY_S
        self._holders: tuple[Holder, ...] = ()
        self._files: tuple[str, ...] = ()

    def poll(self, poll: Poll) -> None:
        """Read the two resources that can fill within a second. If one rises, ask for closer readings."""
        now = poll.now
        batches = self.scene.progress.delivered
        poll.wary |= self._memory_moves
        quick: tuple[tuple[Resource, str, tuple[int, int] | None], ...] = (
            ("descriptors", "the kernel", host.descriptors(os.getpid())),
            ("shm", "", host.shared_memory()),
        )
        for resource, scope, reading in quick:
            if reading:
                self._read(resource, scope, reading, now, batches)
                used, limit = reading
                peak = self._peaks.get(resource, 0)
                self._peaks[resource] = max(peak, used)
                poll.wary |= used - peak > _BRISK * limit
                poll.news |= used >= _FAR * limit

    def observe(self, evidence: Evidence, moment: Moment) -> Evidence:
        now = moment.now
        batches = evidence.delivered
        loaders = evidence.loaders
        if moment.final and not (loaders or evidence.error or evidence.waits.worker_groups):
            return evidence
        workers = [worker for loader in loaders for worker in loader.workers if not worker.ended]
        self.poll(Poll(now))
        if moment.final or now - self._slow_at >= _MEMORY_EVERY_S:
            self._slow_at = now
            self._read_workers_descriptors(workers, now, batches)
            children = _memory_of_children(evidence)
            measures = not (moment.final or self.scene.context.plain)
            if measures:
                kernel = os.getpid(), evidence.kernel.rss
                self._held = self._footprint.total(now, kernel, children, self._memory_moves)
            self._ours.add(Reading(now, batches, self._held or evidence.kernel.rss))
            self._read_memory(now, batches)
            if measures:
                self._note_shares(evidence.kernel.rss, len(workers), len(children))
        died = any(worker.death for loader in loaders for worker in loader.workers)
        died |= any(worker.death for group in evidence.waits.worker_groups for worker in group.workers)
        kills = 0
        if died:
            kills = (self._memory.oom_kills() or 0) - self.scene.oom_kills_before
        self._read_gpu(evidence.gpu, now, batches)
        gauges = tuple(self._gauges.values())
        shares = max(self._shares, key=lambda each: each.own + each.children, default=None)
        return replace(
            evidence,
            host=Host(gauges, kills, self._holders, self._files, self._held, shares),
            loaders=tuple(map(self._with_private_memory, loaders)),
        )

    def _with_private_memory(self, loader: Loader) -> Loader:
        workers = []
        for worker in loader.workers:
            private = self._footprint.private(worker.process.pid, worker.process.rss)
            workers.append(replace(worker, process=replace(worker.process, private=private)))
        return replace(loader, workers=tuple(workers))

    def _note_shares(self, own: int, workers: int, processes: int) -> None:
        used = self._gauges["memory", ""].used
        self._shares.append(MemoryShares(used, own, self._held - own, workers, processes))

    def _read_workers_descriptors(self, workers: list[Worker], now: float, batches: int) -> None:
        """Update the gauge of the worker that has the most open files."""
        counts = []
        for worker in workers:
            pid = worker.process.pid
            if pid and (count := host.descriptors(pid)):
                counts.append((count, pid))
        if counts:
            count, self._fullest_worker = max(counts)
            self._read("descriptors", "a worker", count, now, batches)

    def _read_memory(self, now: float, batches: int) -> None:
        used, limit, scope = self._memory.read()
        before = self._gauges.get(("memory", ""))
        growth = used - before.used if before else limit
        self._memory_moves = growth > _BRISK * limit or (growth > 0 and used > _NEAR * limit)
        self._read("memory", scope, (used, limit), now, batches)

    def _read_gpu(self, state: GpuState, now: float, batches: int) -> None:
        """Gauge live tensors against what torch could get, since its cache fills any GPU in time."""
        if not state.reserved or len(state.devices) != 1:
            return
        [gpu] = state.devices
        if gpu.memory_total and gpu.memory_used is not None:
            room = max(1, state.reserved + gpu.memory_total - gpu.memory_used)
            self._read("gpu", f"GPU {gpu.index}", (state.allocated, room), now, batches)

    def _read(
        self, resource: Resource, scope: str, reading: tuple[int, int], now: float, batches: int
    ) -> None:
        """Add a reading, of the use and the limit, to its gauge."""
        used, limit = reading
        key = (resource, "") if resource == "memory" else (resource, scope)
        series = self._series[key]
        series.add(Reading(now, batches, used))
        history = tuple(series.readings)
        ours = True
        if resource == "memory":  # another program's growth is not this cell's to answer for
            own = self._ours.readings
            ours = own[-1].used - own[0].used >= (history[-1].used - history[0].used) / 3
        self._gauges[key] = Gauge(resource, used, limit, history, scope=scope, ours=ours, at=now)

    def follow_up(self, evidence: Evidence, findings: dict[Finding, Trait], moment: Moment) -> Evidence:
        """Add the variables that hold a resource which is running out.

        Only a frame's own thread can read its variables and leave no trace, so the loop is asked to search.
        """
        if not any(Trait.HELD in traits for traits in findings.values()):
            return evidence
        if moment.final:
            self._find_holders(moment.error)
        elif moment.now - self._searched_at >= _SEARCH_EVERY_S:
            self._searched_at = moment.now
            self.scene.between_steps(self._find_holders).wait(_SEARCH_S)
        return replace(evidence, host=replace(evidence.host, holders=self._holders, open_files=self._files))

    def _find_holders(self, error: BaseException | None = None) -> None:
        frames = user_frames(error)
        candidates = variables.variables(self.scene.context.namespace, frames)
        files = dict.fromkeys(frame.f_code.co_filename for frame in reversed(frames))
        holders = []
        for holder in variables.find_holders(candidates, files):
            if holder.line:
                holder = replace(holder, line=self.scene.sources.frame(holder.line))
            holders.append(holder)
        if holders:
            self._holders = tuple(holders)
        if open_files := self._open_files():
            self._files = open_files

    def _open_files(self) -> tuple[str, ...]:
        """Return a few of a process's ordinary files, if those take over half of its descriptors in use."""
        for pid in (os.getpid(), self._fullest_worker):
            paths = host.ordinary_files(pid)
            count = host.descriptors(pid) if pid else None
            if count is None:
                continue
            in_use, _ = count
            if len(paths) > in_use / 2:
                return tuple(path for path, _ in collections.Counter(reversed(paths)).most_common(3))
        return ()
