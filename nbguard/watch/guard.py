"""One guard, from the start of a cell or `with` block to its end."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from nbguard.loader import teardown
from nbguard.loader.launch import Wiring
from nbguard.loader.tap import Tap
from nbguard.loader.variables import variables
from nbguard.logs.fold import Folder
from nbguard.model.evidence import Evidence
from nbguard.model.report import Finding, Report, State
from nbguard.model.units import size
from nbguard.probes.sources import Sources
from nbguard.watch.assessor import Assessor
from nbguard.watch.collector import Collector
from nbguard.watch.loaders import Scene
from nbguard.watch.options import Options
from nbguard.watch.safety import Safety
from nbguard.watch.saving import save_fix
from nbguard.watch.station import Station
from nbguard.watch.stop import Stopper
from nbguard.watch.watchdog import TICK_S, Watchdog

_RECORD_EVERY_S, _STACKS_S = 1.0, 3.0
_FIRE_EVERY_S, _FIRES_BEFORE_SAYING_SO = 1.0, 7  # torch's own wait ends every 5 s


class Surface(Protocol):
    """Where a guard's output goes. Both methods are called from the watchdog's thread too."""

    def show(self, report: Report) -> None: ...

    def print_hidden(self, text: str) -> None: ...


@dataclass(frozen=True)
class Setting:
    namespace: dict[str, Any]
    cell: str = ""
    cell_label: Callable[[str], str] = field(default=lambda file: "")
    system_root: Path = Path("/")


_active: Guard | None = None


def active() -> Guard | None:
    """A process has one guard at a time, since they would share descriptor 2 and torch's classes."""
    return _active


def _forget_in_child() -> None:
    global _active
    if _active:
        _active.abandon()
    _active = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)


class Guard:
    def __init__(self, options: Options, setting: Setting, station: Station, surface: Surface) -> None:
        self.report = Report()
        self._setting, self._station, self._surface = setting, station, surface
        self._safety, self._folder = Safety(), Folder()
        self._safety.run("record", station.open, once=True)
        self._stopper, self._watchdog = Stopper(), Watchdog(self._tick)
        scene = Scene(threading.get_ident(), setting.namespace, Sources(setting.cell_label))
        wiring = Wiring(station.new_slot, station.relay.pipe if station.relay else None)
        self._tap = Tap(wiring, self._safety.notify)
        self._collector = Collector(self._tap, scene, self._safety, setting.system_root)
        self._assessor = Assessor(self._collector, scene.sources, setting.cell)
        self._undo = contextlib.ExitStack()
        self._recorded: tuple[float, object] | None = None
        self._fired_at, self._fires, self._stopped = -_FIRE_EVERY_S, 0, False
        self.options = options

    @property
    def options(self) -> Options:
        return self._options

    @options.setter
    def options(self, options: Options) -> None:
        self._options = options
        self._tap.workers, self._tap.repairs = options.workers, not options.observe

    def start(self) -> None:
        global _active
        _active = self
        if self._station.trouble:
            self._safety.notify(self._station.trouble)
        relay, cell = self._station.relay, self._collector.cell
        self._safety.run("host", self._collector.host)  # it notes the count of OOM kills so far
        steps: list[tuple[str, Callable[[], object], Callable[[], object]]] = [
            ("stop", self._stopper.arm, self._stopper.disarm),
            *([("stderr", relay.begin, relay.end)] if relay else []),
            ("loader", self._tap.install, self._tap.remove),
            ("thread", cell.hook_threads, cell.unhook_threads),
            ("watchdog", self._watchdog.start, self._watchdog.stop),
        ]
        for name, do, undo in steps:
            self._undo.callback(self._safety.run, f"{name} clean-up", undo, once=True)
            self._safety.run(name, do, once=True)
        # Closed first when the cell ends, so that a kernel with none left can still make its report.
        with contextlib.suppress(OSError):
            for _ in range(4):
                self._undo.callback(_close, os.open(os.devnull, os.O_RDONLY))

    def abandon(self) -> None:
        """In a forked child, which has neither the watchdog nor any business with the record."""
        self._tap.remove()
        self._collector.cell.unhook_threads()

    def finish(self, error: BaseException | None) -> Report:
        global _active
        if _active is not self:
            return self.report
        _active = None
        self._stopper.cancel()
        self._undo.close()
        run = functools.partial(self._safety.run, once=True)
        interrupted = isinstance(error, KeyboardInterrupt)
        state: State = "interrupted" if interrupted else "failed" if error else "finished"
        state = "stopped" if self._stopped else state
        run("stderr", lambda: self._relay(final=True))
        if state == "failed":
            run("loader", lambda: teardown.await_deaths(self._tap.tracks))
        run("rules", lambda: self._assess(state, error))
        if self._stopped or (error is not None and self.report.alarms):
            run("save", lambda: self._offer_save(error))
            if interrupted or not self.options.observe:
                run("teardown", lambda: teardown.retire_all(self._tap.tracks))
        elif interrupted and not self.options.observe:
            run("teardown", lambda: teardown.retire_interrupted(self._tap.tracks))
        self._tap.release()
        self.report = replace(self.report, state=state)
        self._publish()
        return self.report

    def stacks(self) -> Evidence:
        """Evidence with the stack of every live worker that answers in time. Blocks until then."""
        self._collector.wants_stacks = True
        deadline = time.monotonic() + _STACKS_S
        try:
            while _active is self and time.monotonic() < deadline:
                time.sleep(TICK_S / 2)
                if _has_stacks(self._assessor.evidence):
                    break
            return self._assessor.evidence
        finally:
            self._collector.wants_stacks = False

    def _tick(self) -> None:
        self._safety.run("stderr", self._relay)
        position = self._position()
        self._safety.run("rules", lambda: self._assess("running", None))
        self._publish()
        if (finding := self._assessor.reason_to_stop) and not self.options.observe:
            self._safety.run("stop", lambda: self._stop(finding, position))

    def _relay(self, final: bool = False) -> None:
        if (relay := self._station.relay) is None:
            return
        now = time.monotonic()
        text = self._folder.feed(relay.read(), now)
        if final:
            text += self._folder.finish(now)
        if final and relay.skipped:
            text += f"[nbguard] {size(relay.skipped)} came too fast to show, and went to the terminal only.\n"
        if text:
            self._surface.print_hidden(text)

    def _assess(self, state: State, error: BaseException | None) -> None:
        self.report = self._assessor.assess(state, error, self.options.timeout, self._folder.errors)

    def _publish(self) -> None:
        self.report = replace(self.report, notices=self._safety.notices, noise=self._folder.noise)
        self._safety.run("display", lambda: self._surface.show(self.report))
        self._safety.run("record", self._record)

    def _record(self) -> None:
        report, record = self.report, self._station.record
        if record is None or not (self._recorded or report.state == "running" or report.loaders):
            return  # a quick cell with no loader is not worth a write
        at, gist = self._recorded or (0.0, None)
        if report.gist != gist or report.elapsed - at >= _RECORD_EVERY_S:
            self._recorded = report.elapsed, report.gist
            record.write(report, self._assessor.evidence)

    def _position(self) -> object:
        """Changes when the wait that a finding speaks of is over."""
        waits = [(t.key, t.waits) for t in self._tap.tracks if t.waiter == self._stopper.thread]
        return waits or self._collector.cell.position()

    def _stop(self, finding: Finding, position: object) -> None:
        now = self._assessor.clock.now
        if now - self._fired_at < _FIRE_EVERY_S:
            return
        self._fired_at, self._fires = now, self._fires + 1
        if self._fires == _FIRES_BEFORE_SAYING_SO:
            self._safety.notify("nbguard cannot stop this cell inside a native call. Restart the kernel.")

        def deliver() -> str:
            self._stopped = self._tap.stopping = True
            self._fires = 0
            self._assessor.ledger.pin(finding)
            return f"{finding.title} [{finding.code}]"

        self._stopper.fire(lambda: _active is self and self._position() == position, deliver)

    def _offer_save(self, error: BaseException | None) -> None:
        frames = self._collector.user_frames(error) if error else []
        fix = save_fix(variables(self._setting.namespace, frames))
        if fix and self._setting.cell and self.report.findings:
            root, *rest = self.report.findings
            self.report = replace(self.report, findings=(replace(root, fixes=(*root.fixes, fix)), *rest))


def _close(descriptor: int) -> None:
    with contextlib.suppress(OSError):
        os.close(descriptor)


def _has_stacks(evidence: Evidence) -> bool:
    workers = [w.process for loader in evidence.loaders for w in loader.workers if not w.ended]
    return all(process.subject and process.subject.frames for process in (evidence.kernel, *workers))
