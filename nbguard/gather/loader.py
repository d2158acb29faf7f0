"""Evidence of one DataLoader: its progress, the wait for its next batch, and its workers.

It is read from the loader's `Track`, in which the training loop's thread notes each batch.
"""

from __future__ import annotations

import sys
import time
from dataclasses import replace

from nbguard.agent.facts import frames_from
from nbguard.gather.profile import Profile
from nbguard.gather.throughput import Throughput
from nbguard.gather.wait_causes import WaitCauses
from nbguard.gather.worker import WorkerReader
from nbguard.loader import naming
from nbguard.loader.naming import Naming
from nbguard.loader.pool import Pool, Tasks, sample_in_hand
from nbguard.loader.track import Track
from nbguard.logs.tracebacks import unwrap
from nbguard.model.code import Error, own_frame
from nbguard.model.evidence import Emptiness, Loader, Wait, Worker
from nbguard.patterns import waits
from nbguard.run.scene import Scene

_LONG_WAIT_S = 1.2  # from here on, every tick looks
_LOOK_AFTER_S = 2.0  # of one wait, before stacks are gathered
_OFTEN = 3  # empty epochs in a row


class LoaderReader:
    def __init__(self, track: Track, scene: Scene) -> None:
        self.track = track
        self.scene = scene
        self.looking = False  # the present wait is long enough to gather stacks for
        self._site = own_frame(scene.sources.frames(track.stack))
        self._naming = Naming()
        self._named_on = object()  # the occasion on which the names were last looked for
        self.workers: list[WorkerReader] = []
        self.profile = Profile(scene.sources)
        self._causes = WaitCauses()
        self._told_empty = False
        self._serial: object = None  # the track's number for the present wait
        self._since = 0.0  # when that wait began
        self._usual = 0.0  # the seconds of the longest wait that has ended by itself
        self._replaced_for = 0.0  # the seconds of all waits that a recovery has ended
        self._wait: Wait | None = None
        self._replacements = 0
        self._last_workers: tuple[Worker, ...] = ()
        self._throughput = Throughput()
        self._looked_inside: object = None  # the trouble for which the loader was last searched
        self._errors: dict[int, tuple[Error, Error]] = {}  # by id: an error, and the same with its sources

    def poll(self, now: float, timeout: float | None) -> bool:
        """Note when a wait or a worker's stillness begins. Return whether an assessment is needed."""
        track = self.track
        pool = self.track.pool
        news = bool(track.error or track.unsent)
        self._know_workers(pool)
        for reader in self.workers:
            news |= reader.poll(now)
        waiter = self._time_wait(now)
        self._causes.note(now, track)
        self.profile.sample(self.workers, waiter)
        news |= bool(track.emptiness) and not self._told_empty
        self._told_empty = bool(track.emptiness)
        # With no agent to tell of it, a lost batch shows only to several looks at the queues.
        patience = 0 if any(each.member.unequipped for each in self.workers) else _LONG_WAIT_S
        return news or bool(waiter and now - self._since >= min(patience, self._deadline(timeout) / 8))

    def _know_workers(self, pool: Pool | None) -> None:
        """Keep one reader for each of the pool's present workers."""
        if pool is None:
            self.workers = []
            return
        known = {id(reader.member): reader for reader in self.workers}
        self.workers = [
            known.get(id(member)) or WorkerReader(member, self.scene.sources, pool.samples)
            for member in list(pool.members)
        ]

    def _deadline(self, timeout: float | None) -> float:
        """Return the seconds of waiting after which a report is due."""
        return min(timeout or waits.BUSY_S, self.track.own_timeout or waits.BUSY_S)

    def observe(self, now: float, timeout: float | None, final: bool, failed: bool, stacks: bool) -> Loader:
        """Return the loader's evidence.

        `final` says that the cell has ended, and `failed` that an error ended it. `stacks` asks for every
        worker's stack, even with no wait.
        """
        track = self.track
        pool = self.track.pool
        self._know_workers(pool)
        wait = self._observe_wait(now)
        tasks = pool.tasks() if pool else None
        for reader in self.workers:
            reader.refresh()
        at_queue = wait is not None and waits.at_result_queue(wait.frames) and self._serial == track.wait
        lost = pool.lost(tasks, at_queue) if pool else []
        if wait:
            wait = replace(wait, workers=self._suspects(wait, tasks))
        workers = self._observe_workers(now, wait, timeout, stacks)
        if wait is None and track.error and "DataLoader timed out" in track.error.message:
            wait = self._wait
            workers = self._last_workers or workers  # as they were when torch gave up
        self._wait = wait
        self._last_workers = workers
        members = [reader.member for reader in self.workers]
        failed_workers = sum(member.died + member.sends_cuda for member in members)
        trouble = len(lost), failed_workers
        if any(trouble) and trouble != self._looked_inside:
            self._looked_inside = trouble
            track.look_inside()
        ongoing = time.perf_counter() - track.wait_began if track.waiter else 0.0
        active = track.active + ongoing
        handles = list(track.past_handles)
        for member in members:
            handles += member.handles
        empty = self._emptiness(final)
        has_warnings = handles or track.past_losses or track.unsent
        troubled = bool(failed or empty or self.looking or any(trouble) or has_warnings)
        needs_settings = self.profile.has_begun and track.starts > 1  # to offer persistent workers
        names = self._find_names(troubled or needs_settings, final)
        return Loader(
            key=track.key,
            dataset=track.dataset,
            name=names.loader,
            data=names.dataset,
            settings=names.settings,
            iterable=track.iterable,
            num_workers=track.num_workers,
            start_method=pool.start_method if pool else "",
            own_timeout=track.own_timeout,
            has_init_fn=track.has_init_fn,
            made_earlier=track.made_earlier,
            site=self._site,
            spare=track.spare and not track.delivered and not track.waiter,
            epoch=track.epoch,
            batch=track.batch,
            total=track.total,
            delivered=track.delivered,
            rate=self._rate(active, final),
            wait_share=min(1.0, (track.waited + ongoing) / active) if active else 0.0,
            active_for=active,
            stalled_for=self._replaced_for + max(self._usual, ongoing),
            starts=track.starts,
            starting_for=self._causes.starting,
            idle_for=self._causes.idle,
            remade=track.remade,
            wait=wait,
            workers=workers,
            lost=tuple(replace(b, error=self._resolved(b.error)) for b in [*lost, *track.past_losses]),
            handles=tuple(dict.fromkeys(handles)),
            error=self._resolved(track.error),
            failed_to_start=track.starting,
            parts=track.parts,
            shipped=track.shipped,
            sends_cuda=any(member.sends_cuda for member in members),
            cuda_lines=self.scene.sources.frames(track.cuda_lines),
            empty=empty,
            own_epoch=track.own_epoch,
            hot_lines=self.profile.lines(),
        )

    def _emptiness(self, final: bool) -> Emptiness | None:
        """Return why the latest epoch had no batch, if it had none."""
        track = self.track
        by_all = self.scene.progress.delivered
        delivered_then, by_all_then = track.empty_at
        if track.emptiness is None or delivered_then != track.delivered:
            return None
        # To ask a finished iterator once or twice more is how many a loop finds its end.
        ended_with_no_batch = final and not by_all
        if track.emptiness.used_up and track.empties < _OFTEN and not ended_with_no_batch:
            return None
        first, last = track.empty_span
        lately = time.perf_counter() - last < max(1.0, 3 * (last - first) / track.empties)
        spinning_for = 0.0
        if track.empties >= _OFTEN and by_all_then == by_all and (lately or final):
            spinning_for = last - first
        return replace(track.emptiness, times=track.empties, spinning_for=spinning_for)

    def _time_wait(self, now: float) -> int:
        """Note when a wait for a batch begins or ends. Return the thread that waits, or 0."""
        track = self.track
        serial = track.wait
        waiter = track.waiter
        if track.replacements != self._replacements:  # a wait that had to be ended is not a usual one
            if self._wait:
                self._replaced_for += self._wait.seconds
            self._replacements = track.replacements
            self._wait = None
        if serial != self._serial or not waiter:
            if self._wait:
                self._usual = max(self._usual, self._wait.seconds)
            self._serial = serial if waiter else None
            self._since = now
        return waiter

    def _observe_wait(self, now: float) -> Wait | None:
        track = self.track
        waiter = self._time_wait(now)
        frame = sys._current_frames().get(waiter)
        if frame is None:
            return None
        seconds = now - self._since
        samples = sample_in_hand(frame) if not track.num_workers and seconds >= 1 else ()
        frames = frames_from(frame)
        frame = None  # reading sources may take long, and it holds the iterator
        if seconds:
            frames = self.scene.sources.frames(frames)
        return Wait(seconds, self._usual, frames, by_cell=waiter == self.scene.thread, samples=samples)

    def _suspects(self, wait: Wait, tasks: Tasks | None) -> tuple[int, ...]:
        """Return the ids of the workers that could end the wait, the likeliest first."""
        members = [reader.member for reader in self.workers]
        if self.track.starting and any(frame.function == "start" for frame in wait.frames):
            return tuple(member.id for member in members[-1:])
        if not waits.at_result_queue(wait.frames):
            return ()
        if tasks is None or not tasks.outstanding:
            return tuple(m.id for m in members if m.phase != "idle") or tuple(m.id for m in members)
        owing = [worker for _, worker in sorted(tasks.outstanding.items())]
        if tasks.in_order:
            owing = owing[:1]
        busy = [member.id for member in members if member.phase not in ("idle", "done")]
        # One that has done its part can be held up by another: they share a pipe, and the kernel
        # must ask the sender of each tensor for its memory before it reads on.
        if busy and set(busy).isdisjoint(owing):
            return tuple(busy)
        return tuple(dict.fromkeys(owing))

    def _observe_workers(
        self, now: float, wait: Wait | None, timeout: float | None, stacks: bool
    ) -> tuple[Worker, ...]:
        seconds = wait.seconds if wait else 0.0
        suspects = wait.workers if wait else ()
        deadline = self._deadline(timeout)
        self.looking = wait is not None and seconds >= min(_LOOK_AFTER_S, deadline / 4)
        workers = []
        for reader in self.workers:
            awaited = seconds > 0 and (reader.member.phase != "idle" or reader.member.id in suspects)
            look = stacks or (awaited and self.looking)
            urgent = stacks or seconds >= deadline - 1
            workers.append(reader.observe(now, self.track.subsets, awaited, look, urgent))
        return tuple(workers)

    def _rate(self, active: float, final: bool) -> float:
        track = self.track
        if final:
            return track.delivered / active if active else 0.0
        silence = time.perf_counter() - track.last_seen
        return self._throughput.read(track.active, track.delivered, silence, track.num_workers)

    def _find_names(self, troubled: bool, final: bool) -> Naming:
        """Return the variables that name the loader and its dataset.

        They are looked for again on each new occasion, since a variable may have been given another loader.
        """
        occasion = self.track.epoch, troubled, final
        if occasion != self._named_on and (troubled or not (final and self._naming.loader)):
            find = naming.in_full if troubled else naming.at_a_glance
            self._named_on = occasion
            self._naming = find(self.track, self.scene.context.namespace)
        return self._naming

    def _resolved(self, error: Error | None) -> Error | None:
        """Return the error with its source lines. The result is cached."""
        if error is None:
            return None
        if id(error) not in self._errors:
            if len(self._errors) > 256:
                self._errors.clear()
            self._errors[id(error)] = error, self.scene.sources.error(unwrap(error))
        _, resolved = self._errors[id(error)]
        return resolved
