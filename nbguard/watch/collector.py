"""Gather one moment's evidence from every observer."""

from __future__ import annotations

import os
import sys
import threading
import time
import traceback
from dataclasses import replace
from types import FrameType

from nbguard.loader.tap import Tap
from nbguard.loader.track import Track
from nbguard.model import signs
from nbguard.model.evidence import Evidence, Host, Loader, Process, Rank
from nbguard.model.gpu import GpuState
from nbguard.model.ranks import Place
from nbguard.probes.sources import origin_of
from nbguard.record.flight import FlightRecord
from nbguard.rules import stalls, waits
from nbguard.watch import aftermath
from nbguard.watch.cell import CellObserver
from nbguard.watch.collectives import PlaceObserver
from nbguard.watch.gpu_waits import GpuWaitObserver
from nbguard.watch.gpus import GpuObserver, cuda_in_use
from nbguard.watch.loaders import LoaderObserver, Scene
from nbguard.watch.pace import Glance
from nbguard.watch.ranks import RankObserver
from nbguard.watch.resources import HostObserver
from nbguard.watch.safety import Safety
from nbguard.watch.setting import Setting

_SEARCH_S = 0.5  # for the next step to begin; after that, the next look has the answer


class Collector:
    def __init__(
        self, tap: Tap, scene: Scene, safety: Safety, setting: Setting, record: FlightRecord | None
    ) -> None:
        self._tap, self._scene, self._safety = tap, scene, safety
        self.cell = CellObserver(scene)
        self._system_root = setting.system_root
        self.ranks = RankObserver(record.ranks if record else None, scene.sources)
        self.place = PlaceObserver(scene, setting)
        self._is_child = setting.program is not None
        self._host: HostObserver | None = None
        self.observers: dict[int, LoaderObserver] = {}
        self._loaders: dict[int, Loader] = {}
        self._kernel, self._gauges = Process(os.getpid()), Host()
        self._spell = self._usual_block = self._engaged_at = 0.0
        self._progress_then = self._progress_glanced = self._mendings = 0
        self.wants_stacks = False
        self._gpus, self._gpu_waits, self._gpu = (
            GpuObserver(record.gpu if record else None),
            GpuWaitObserver(scene),
            GpuState(),
        )
        self._allocator_at = 0.0
        self._search: object = None

    @property
    def progress(self) -> int:
        return self._tap.delivered

    @property
    def saw_nothing(self) -> bool:
        return not (self._tap.tracks or self.cell.thread_errors or self.ranks.any_begun)

    def _begun_tracks(self) -> list[Track]:
        return [track for track in self._tap.tracks if track.epoch]

    def glance(self, now: float, timeout: float | None) -> Glance:
        tracks, progress, host = self._begun_tracks(), self.progress, self.host()
        news = not host.glance(now, progress)
        for track in tracks:
            if track.key not in self.observers and (track.busy or track.error):
                self.observers[track.key] = LoaderObserver(track, self._scene)
                news |= bool(track.pool)
            news |= track.key in self.observers and self.observers[track.key].glance(now, timeout)
        news |= bool(tracks) and not self._loaders
        # Only a look times a collective, or reads the records of ranks.
        among_ranks = self._is_child or self.ranks.any_alive
        news = news or (among_ranks and progress == self._progress_glanced)
        self._progress_glanced = progress
        return Glance(
            now,
            self.cell.note_movement(now, progress),
            any(track.waiter for track in tracks) or self.cell.rests,
            time.process_time(),
            news,
            wary=among_ranks or host.moves,
        )

    def collect(self, now: float, base: Evidence, final: bool) -> Evidence:
        self._safety.run("loader", lambda: self._observe_loaders(now, base, final))
        recent = sorted(self.observers.values(), key=lambda o: (not o.track.waiter, -o.track.last_seen))
        loaders = tuple(self._loaders[o.track.key] for o in recent if o.track.key in self._loaders)
        if final:
            self._kernel = replace(self._kernel, still_for=0, threads=(), children=())
        else:
            self._safety.run("thread", lambda: self._observe_cell(now, loaders))
        if loaders or base.error or not final:
            self._safety.run("GPU", lambda: self._observe_gpus(now, base, final))
            self._safety.run("host", lambda: self._observe_host(now, loaders, final))
        evidence = replace(
            base,
            kernel=self._kernel,
            loaders=loaders,
            host=self._gauges,
            gpu=self._gpu,
            delivered=self.progress,
        )
        ranks, place = self._safety.read(
            "rank", lambda: self._observe_ranks(now, evidence, final), (base.ranks, base.place)
        )
        return replace(
            evidence,
            ranks=ranks,
            place=place,
            awaits_children_for=now - self._engaged_at if ranks else 0,
            usual_block=self._time_blocks(evidence),
            thread_errors=tuple(self.cell.thread_errors),
        )

    def _observe_ranks(
        self, now: float, evidence: Evidence, final: bool
    ) -> tuple[tuple[Rank, ...], Place | None]:
        return self.ranks.observe(now, final), self.place.observe(now, evidence, final)

    def _observe_loaders(self, now: float, base: Evidence, final: bool) -> None:
        tracks = self._begun_tracks()
        self.observers = {t.key: self.observers.get(t.key) or LoaderObserver(t, self._scene) for t in tracks}
        self._loaders = {}  # stale evidence must not outlive a failure here
        self._loaders = {
            key: each.observe(now, base.timeout, final, bool(base.error), self.wants_stacks)
            for key, each in self.observers.items()
        }
        for observer in self.observers.values():
            for notice in (notice for worker in observer.workers for notice in worker.member.broken_probes):
                self._safety.notify(notice)

    def _observe_cell(self, now: float, loaders: tuple[Loader, ...]) -> None:
        workers = {worker.process.pid for loader in loaders for worker in loader.workers}
        look = any(observer.looking for observer in self.observers.values())
        look = look or self.wants_stacks or self.ranks.any_blocked
        self._kernel = Process(os.getpid())
        self._kernel = self.cell.observe(now, self.progress, workers, look)
        if not waits.only_awaits_children(self._kernel):
            self._engaged_at = now

    def _observe_gpus(self, now: float, base: Evidence, final: bool) -> None:
        if base.error and signs.CUDA.search(base.error.full_text):
            self._gpus.await_reading()
        self._gpu = gpu = self._gpus.observe()
        if final:
            return
        self._gpu = replace(gpu, wait=self._gpu_waits.observe(now, self.progress, gpu))
        if cuda_in_use() and now - self._allocator_at >= 1:
            self._allocator_at, self._tap.errands[self._gpus.read_allocator] = now, None
        if self._gpus.allocator and len(gpu.devices) == 1:
            self.host().add_gpu(now, self.progress, gpu.devices[0], *self._gpus.allocator)

    def examine(self, evidence: Evidence, error: Exception) -> Evidence:
        known = self._tap.tracks, self._scene.namespace, self.user_frames(error)
        return self._safety.read(
            "culprit", lambda: aftermath.examine(evidence, error, *known), evidence, once=True
        )

    def _observe_host(self, now: float, loaders: tuple[Loader, ...], final: bool) -> None:
        self._gauges = self.host().observe(now, self.progress, loaders, self._kernel.rss, final)

    def find_holders(self, now: float, host: Host, error: BaseException | None, final: bool) -> Host:
        """Only a frame's own thread can read its variables and leave no trace, so the loop is asked to."""
        observer, done = self.host(), threading.Event()

        def search() -> None:
            self._safety.run("variable", lambda: observer.find_cause(now, self.user_frames(error)))
            done.set()

        if final:
            search()
        elif observer.needs_search(now) and self._search not in self._tap.errands:
            self._search, self._tap.errands[search] = search, None
            done.wait(_SEARCH_S)
        return observer.with_cause(host)

    def host(self) -> HostObserver:
        self._host = self._host or HostObserver(self._scene, self._system_root)
        return self._host

    def _time_blocks(self, evidence: Evidence) -> float:
        """The longest spell of being blocked that has ended by itself."""
        spells = [evidence.kernel.still_for] if waits.is_blocked(evidence.kernel) else []
        spells += [
            min(worker.process.still_for, loader.wait.seconds)
            for loader in evidence.loaders
            for worker in loader.workers
            if loader.wait
            and worker.id in loader.wait.workers
            and waits.is_blocked(worker.process, stalls.neighbours(worker, loader, evidence))
        ]
        spell = max(spells, default=0.0)
        if (mendings := sum(track.mendings for track in self._tap.tracks)) != self._mendings:
            self._mendings, self._spell = mendings, 0.0
        if spell < self._spell and self.progress != self._progress_then:
            self._usual_block = max(self._usual_block, self._spell)
        if spell or self.progress != self._progress_then:
            self._spell, self._progress_then = spell, self.progress
        return self._usual_block

    def user_frames(self, error: BaseException | None) -> list[FrameType]:
        """The user's and their libraries' frames, outermost first: the error's, or else this thread's."""
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))][::-1]
        if error is not None:
            frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        return [frame for frame in frames if origin_of(frame.f_code.co_filename) != "runtime"]
