"""Write one cell's entries in the flight record: the files that tell of a kernel, even after its death."""

from __future__ import annotations

import collections
import time
from dataclasses import replace

from nbguard.guarding import fault_log
from nbguard.guarding.fault_log import FaultLog
from nbguard.guarding.trail import Trail
from nbguard.model.evidence import Evidence, Loader, Rank
from nbguard.model.kernel import Point
from nbguard.model.report import Report
from nbguard.record import layout
from nbguard.record.flight import FlightRecord
from nbguard.run.cell_context import Page
from nbguard.run.scene import Scene

_EVERY_S = 0.9
_POINTS = 120


def _rate(loaders: tuple[Loader, ...], ranks: tuple[Rank, ...]) -> float:
    """Return the rate of the loader that was used last, summed over this process and its ranks."""
    by_process = [loaders, *(rank.evidence.loaders for rank in ranks if rank.alive)]
    return sum(each[0].rate for each in by_process if each)


def _kept(evidence: Evidence) -> Evidence:
    """Return the evidence to record: without the ranks, and with only the first reading of each gauge.

    A post-mortem needs only where each gauge began.
    """
    gauges = tuple(replace(gauge, history=gauge.history[:1]) for gauge in evidence.host.gauges)
    distributed = replace(evidence.distributed, ranks=(), remote=())
    return replace(evidence, distributed=distributed, host=replace(evidence.host, gauges=gauges))


class Recorder:
    def __init__(self, record: FlightRecord, scene: Scene) -> None:
        self._record = record
        self._scene = scene
        self.folder = record.folder
        self.counters = record.journal.words
        self._faults = FaultLog(record.faults)
        self._written: tuple[float, object] | None = None  # the time and the gist of the last report written
        self._timeline: collections.deque[Point] = collections.deque(maxlen=_POINTS)
        self._began = time.time()
        self.run = ""
        self._trail = Trail(record.trail, scene, self._began)

    def begin(self) -> None:
        """Start the run's record before the cell runs, since it can freeze or die before the first tick."""
        context = self._scene.context
        record = self._record
        self.counters[layout.OOM_KILLS] = self._scene.oom_kills_before
        self.counters[layout.IN_VS_CODE] = context.in_vs_code()
        cells = context.cells(record.has_cell)
        options = vars(self._scene.options)
        number = record.begin_run(cells, context.cell_id, self._began, options)
        self.run = layout.run_name(self.folder.name, number)
        self._faults.arm()
        self.counters[layout.STACK_SIGNAL] = self._faults.signal

    def note_watchdog(self, thread: int) -> None:
        self.counters[layout.WATCHDOG_THREAD] = thread

    def stamp_interrupt(self) -> None:
        """Note the time of an interrupt.

        Jupyter interrupts a kernel just before it kills it, which tells a restart from a kill.
        """
        self.counters[layout.INTERRUPTED_AT] = int(time.time() * 1000)

    def stamp(self) -> None:
        """Write the heartbeat, which shows that the watchdog still ticks."""
        self.counters[layout.HEARTBEAT] = int(time.time() * 1000)
        self.counters[layout.LEAVING] = self._scene.context.leaving()
        self.counters[layout.IN_VS_CODE] = self._scene.context.in_vs_code()

    def beat(self) -> None:
        """Write the heartbeat, and note where the cell is."""
        self.stamp()
        if self._scene.running:
            self._trail.extend()

    def restore(self) -> None:
        """Make the record's files again, after they have been deleted."""
        self._record.restore()
        self.counters = self._scene.tap.counters = self._record.journal.words
        self._written = None
        if self._scene.relay:
            self._scene.relay.restore()

    def write(self, report: Report, evidence: Evidence) -> None:
        has_news = report.state == "running" or report.trains or report.findings or evidence.distributed.place
        if not (self._written or has_news):
            return  # a quick cell with nothing to tell is not worth a write
        at, gist = self._written or (0.0, None)
        if report.gist != gist or report.elapsed - at >= _EVERY_S:
            self._written = report.elapsed, report.gist
            if report.state == "running":  # the last report's rate is the whole run's
                self._extend_timeline(evidence)
            report = replace(report, printed=self._last_lines(report))
            self._record.write(self._scene.context.cell_id, report, _kept(evidence), tuple(self._timeline))
            if report.state != "running" and self._scene.context.cell_id:  # a page may have missed it
                self._record.note_outcome(report)

    def _last_lines(self, report: Report) -> tuple[str, ...]:
        page = self._scene.surface
        if not isinstance(page, Page):
            return ()
        # Only in a cell that has lasted a while can the page have been closed.
        return page.last_lines(wait=report.state != "running" and report.elapsed >= _EVERY_S)

    def _extend_timeline(self, evidence: Evidence) -> None:
        seconds = evidence.elapsed - (self._timeline[-1].at if self._timeline else 0)
        if seconds >= _EVERY_S / 2:
            busy = [gpu.utilisation for gpu in evidence.gpu.devices if gpu.utilisation is not None]
            used = [gpu.memory_used for gpu in evidence.gpu.devices if gpu.memory_used is not None]
            progress = evidence.training.progress
            point = Point(
                at=evidence.elapsed,
                rate=round(_rate(evidence.loaders, evidence.distributed.ranks), 4),
                rss=evidence.host.held or evidence.kernel.rss,
                loss=progress.loss if progress else None,
                gpu_utilisation=max(busy, default=None),
                gpu_memory=sum(used) if used else None,
            )
            self._timeline.append(point)

    def abandon(self) -> None:
        """Stop writing to the record in a forked child, whose crash is not the kernel's."""
        self._faults.disarm()
        self.counters = memoryview(bytearray(self.counters.nbytes)).cast("q")

    def close(self) -> None:
        """Stop logging crashes, now that the cell is over. Its last report is still to come."""
        self.counters[layout.STACK_SIGNAL] = 0
        self._faults.disarm()
        self.beat()

    def end(self) -> None:
        """Mark the guard as no longer running. This comes last, so a reader then finds the last report."""
        self.counters[layout.RUNNING] = 0


class PlainRecorder(Recorder):
    """The recorder of a cell with no guard. It writes evidence, but no reports."""

    def begin(self) -> None:
        scene = self._scene
        record = self._record
        self.counters[layout.OOM_KILLS] = scene.oom_kills_before
        self.counters[layout.IN_VS_CODE] = scene.context.in_vs_code()
        self.counters[layout.STACK_SIGNAL] = fault_log.keep_armed(record.faults)
        self.counters[layout.PLAIN_AT] = scene.relay.overhear() if scene.relay else 0
        record.begin_plain(scene.context.cells(record.has_cell), scene.context.cell_id, self._began)

    def write(self, report: Report, evidence: Evidence) -> None:
        at, _ = self._written or (0.0, None)
        if report.elapsed - at >= _EVERY_S:
            self._written = report.elapsed, None
            self._record.write_plain(_kept(evidence))

    def close(self) -> None:
        self.counters[layout.STACK_SIGNAL] = self.counters[layout.RECORDING] = 0
        if relay := self._scene.relay:  # first, so that no fault below leaves descriptor 2 diverted
            relay.end()
            relay.flush()
        self.beat()
