"""Evidence of how far the cell's loops have come: its training, a silent loop, or one that cannot end."""

from __future__ import annotations

import sys
import threading
import time
import traceback
from dataclasses import replace

from nbguard.gather.losses import LossObserver
from nbguard.gather.observer import Moment, Observer, Poll
from nbguard.gather.whereabouts import WhereaboutsObserver
from nbguard.hooks import registry
from nbguard.hooks.installer import Installer
from nbguard.hooks.pending import Caller
from nbguard.loader.losses import hide_from_the_compiler
from nbguard.loops.loop import Loop
from nbguard.loops.overruns import LongTurns, Overruns
from nbguard.loops.sampler import Occasion, Sampler
from nbguard.loops.silence import Silence
from nbguard.loops.training import TrainingProgress
from nbguard.model.evidence import Evidence
from nbguard.model.progress import Count, Hotspot, Overrun, Progress
from nbguard.run.scene import Scene

_SILENT_AFTER_S = 2.0
_ASK_EVERY_S = 0.7
_SPARE_DEPTH = 100  # frames below the recursion limit, which a reading may need


class ProgressObserver(Observer):
    name = "progress observer"
    needs = (LossObserver, WhereaboutsObserver)

    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._sampler = Sampler(scene.tap, self._on_fault)
        self._training = TrainingProgress(scene.progress)
        self._silence = Silence()
        self._overruns = Overruns()
        self._long_turns = LongTurns(time.perf_counter())
        self._moves = 0
        self._moved_at = 0.0  # by the run's clock
        self._asked_at = 0.0
        self._request = Installer()

    def open(self) -> None:
        self._sampler.install()

    def close(self) -> None:
        self._request.remove()
        self._sampler.remove()

    def _on_fault(self, error: Exception) -> None:
        self.scene.faults.notify(f"nbguard cannot read this cell's loops; the run goes on. ({error!r})")

    def poll(self, poll: Poll) -> None:
        moves = self.scene.progress.moves
        if moves != self._moves:
            poll.news |= not self._moves  # so that the card shows the first step at once
            self._moves = moves
            self._moved_at = poll.now
            self._silence = Silence()
        self._take_readings()
        if poll.now - self._moved_at >= _SILENT_AFTER_S / 2:
            self._silence.add_stack(self.scene.top_frame())
        if poll.now - self._moved_at >= _SILENT_AFTER_S and poll.now - self._asked_at >= _ASK_EVERY_S:
            self._asked_at = poll.now
            self._ask_for_a_reading()

    def _take_readings(self) -> None:
        readings = self._sampler.readings
        while readings:
            reading = readings.popleft()
            self._training.take(reading)
            self._overruns.take(reading)
            self._long_turns.take(reading)
            if reading.occasion is Occasion.SILENCE:
                self._silence.take(reading)
        self._training.follow_the_pass(time.perf_counter())

    def _ask_for_a_reading(self) -> None:
        """Only a frame's own thread can read its variables safely, so the cell's thread is asked to."""
        top = self.scene.top_frame()
        if top is None or self.scene.thread != threading.main_thread().ident:
            return
        files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(top)]
        if len(files) > sys.getrecursionlimit() - _SPARE_DEPTH:
            return
        if "<frozen importlib._bootstrap>" in files:  # an import has many loops, and none is the user's
            return
        hide_from_the_compiler(Caller.__bool__)
        self._request.remove()
        self._request.install(registry.READ_LOOPS, self._read_in_the_cell)

    def _read_in_the_cell(self) -> None:
        is_traced = sys.gettrace() is not None or sys.getprofile() is not None
        if self.scene.running and not is_traced:  # a debugger may be in the middle of using those variables
            self._sampler.in_silence()

    def observe(self, evidence: Evidence, moment: Moment) -> Evidence:
        self._take_readings()
        now = time.perf_counter()
        quiet_for = moment.now - self._moved_at if self._moves == self.scene.progress.moves else 0.0
        has_finished = moment.final and moment.error is None
        progress = self._training.progress(now, quiet_for, has_finished, is_running=not moment.final)
        if progress == Progress() and evidence.loaders:  # no reading fits the loader's present pass
            loader = evidence.loaders[0]
            progress = Progress(counts=(Count("batch", loader.batch, loader.total),))
        if evidence.training.bad_loss:
            progress = replace(progress, loss=None, curve=())
        if not moment.final:
            progress = replace(progress, long_turn=self._long_turns.long_turn())
        training = replace(
            evidence.training,
            progress=None if progress == Progress() else progress,
            overrun=None if has_finished else self._overrun(moment),
        )
        waits = evidence.waits
        if waits.where:
            waits = replace(waits, where=replace(waits.where, hotspot=self._hotspot(now)))
        return replace(evidence, training=training, waits=waits)

    def _overrun(self, moment: Moment) -> Overrun | None:
        loop = self._overruns.loop
        if loop is not None and not moment.final and not self._is_in(loop):
            self._overruns.forget()
        overrun = self._overruns.overrun(moment.now, self.scene.progress.tracks)
        if overrun is None:
            return None
        return replace(overrun, site=self.scene.sources.frame(overrun.site))

    def _is_in(self, loop: Loop) -> bool:
        """Return whether the cell is still inside this loop's lines."""
        top = self.scene.top_frame()
        if top is None or loop.site is None:
            return False
        return any(
            frame.f_code.co_filename == loop.site.file and loop.site.line <= (line or 0) <= loop.last_line
            for frame, line in traceback.walk_stack(top)
        )

    def _hotspot(self, now: float) -> Hotspot:
        hotspot = self._silence.hotspot(now)
        sources = self.scene.sources
        return replace(
            hotspot,
            function=hotspot.function and sources.frame(hotspot.function),
            loop=hotspot.loop and sources.frame(hotspot.loop),
        )
