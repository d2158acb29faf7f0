"""One guard, from the start of a cell or `with` block to its end."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from nbguard.agent.facts import chain
from nbguard.loader import teardown
from nbguard.loader.launch import Wiring
from nbguard.loader.slots import Slots
from nbguard.loader.tap import Tap
from nbguard.model.evidence import Evidence
from nbguard.model.report import Finding, Report, State
from nbguard.probes.sources import Sources
from nbguard.record import layout
from nbguard.record.mailbox import Mailbox
from nbguard.watch import current, lineage
from nbguard.watch.assessor import Assessor
from nbguard.watch.awaited import awaited_processes
from nbguard.watch.collector import Collector
from nbguard.watch.commands import STACKS_S, Commands, has_stacks
from nbguard.watch.hidden import HiddenOutput
from nbguard.watch.loaders import Scene
from nbguard.watch.options import Options
from nbguard.watch.pace import CALM_TICK_S, TICK_S
from nbguard.watch.recorder import Recorder
from nbguard.watch.recovery import Recoverer
from nbguard.watch.safety import Safety
from nbguard.watch.saving import save_fix
from nbguard.watch.setting import Setting, Surface
from nbguard.watch.station import Station
from nbguard.watch.stop import Stopper, TrainingStopped

_FIRE_EVERY_S, _FIRES_BEFORE_SAYING_SO = 1.0, 7  # torch's own wait ends every 5 s


def _forget_in_child() -> None:
    if current.guard:
        current.guard.abandon()
    current.guard = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)


class Guard:
    def __init__(self, options: Options, setting: Setting, station: Station, surface: Surface) -> None:
        self.report = Report()
        self._setting, self._station, self.surface = setting, station, surface
        self._safety = Safety()
        self._safety.run("record", lambda: station.open(setting.system_root), once=True)
        self._hidden = HiddenOutput(station.relay, surface)
        self._recorder = station.record and Recorder(station.record, setting.cell_id)
        self._commands: Commands | None = None
        self._stopper = Stopper()
        scene = Scene(threading.get_ident(), setting.namespace, Sources(setting.cell_label))
        wiring = Wiring(
            Slots(station.new_slot), station.relay.pipe if station.relay and station.relay.captures else None
        )
        self._tap = Tap(wiring, self._safety.notify, self._recorder.pulse if self._recorder else None)
        self._collector = Collector(self._tap, scene, self._safety, setting, station.record)
        self._recoverer = Recoverer(self._tap)
        self._assessor = Assessor(self._collector, self._recoverer, scene.sources, setting.cell)
        self._undo: list[tuple[str, Callable[[], object]]] = []
        self._spare: list[int] = []  # descriptors
        self._fired_at, self._fires = -_FIRE_EVERY_S, 0
        self._stopped_at: int | None = None  # the progress at the latest stop
        self._asked_to_stop = self._asked_for_stacks = False
        self.thread = scene.thread
        self.options = options

    @property
    def options(self) -> Options:
        return self._options

    @options.setter
    def options(self, options: Options) -> None:
        self._options = options
        self._tap.workers, self._tap.repairs.allowed = options.workers, not options.observe
        self._recoverer.enabled = options.recover and not options.observe
        self._tap.repairs.set_recovering(self._recoverer.enabled)

    @contextlib.contextmanager
    def shared_with_this_thread(self, given: dict[str, Any]) -> Iterator[None]:
        """For a `nbguard.guard()` block in another thread, whose options are not this guard's."""
        if given.keys() - {"workers"}:
            self._safety.notify("A guard in another thread can set only `workers` while this one runs.")
        by_thread, thread = self._tap.workers_by_thread, threading.get_ident()
        with contextlib.ExitStack() as undo:
            if thread in by_thread:
                undo.callback(by_thread.__setitem__, thread, by_thread[thread])
            if "workers" in given:
                undo.callback(by_thread.pop, thread)
                by_thread[thread] = given["workers"]
            yield

    def start(self) -> None:
        current.guard = self
        if self._station.trouble:
            self._safety.notify(self._station.trouble)
        relay, cell = self._station.relay, self._collector.cell
        self._safety.run("record", self._begin_record, once=True)
        self._safety.run("GPU", current.note_earlier_error, once=True)
        steps: list[tuple[str, Callable[[], object], Callable[[], object]]] = [
            ("stop", self._stopper.arm, self._stopper.disarm),
            ("loader", self._tap.install, self._tap.remove),
            ("thread", cell.hook_threads, cell.unhook_threads),
            *([("stderr", relay.begin, relay.end)] if relay else []),
            ("watchdog", self._start_watchdog, self._station.watchdog.stop),
        ]
        for name, do, undo in steps:
            self._undo.append((name, undo))
            self._safety.run(name, do, once=True)
        # Closed first when the cell ends, so that a kernel with none left can still make its report.
        with contextlib.suppress(OSError):
            self._spare.append(os.open(os.devnull, os.O_RDONLY))
            for _ in range(3):
                self._spare.append(os.dup(self._spare[0]))

    def _begin_record(self) -> None:
        oom_kills = self._collector.host().kills_before
        if self._recorder and self._station.record:
            self._recorder.begin(self._setting.cells, oom_kills, vars(self.options))
            if self._setting.program is None or self._setting.one_block:
                self._undo.append(("rank", lineage.announce(str(self._station.record.folder))))
            if self._setting.program is not None:  # it may die before its first look, and needs a name
                self._recorder.write(self.report, Evidence(place=self._collector.place.locate()))
            mailbox = Mailbox(self._station.record.mailbox, self._recorder.run)
            self._commands = Commands(
                mailbox, {"stop": self._stop_on_request, "recover": self._recover_on_request}
            )

    def _start_watchdog(self) -> None:
        thread = self._station.watchdog.start(self._tick)
        if self._recorder:
            self._recorder.pulse[layout.WATCHDOG_THREAD] = thread

    def note_interrupt(self) -> None:
        self._assessor.interrupted_at = time.monotonic()
        if self._recorder:
            self._recorder.stamp_interrupt()

    def abandon(self) -> None:
        """In a forked child, which has neither the watchdog nor any business with the record."""
        self._collector.cell.unhook_threads()
        if self._recorder:
            self._recorder.abandon()
        if self._tap.starts_workers:  # it will never train, and each page that it touches is copied
            self._tap.close()
            return
        self._tap.remove()
        lineage.cell_label = self._setting.cell_label
        lineage.await_training()

    def finish(self, error: BaseException | None) -> Report:
        if current.guard is not self:
            return self.report
        current.guard = None
        self._stopper.cancel()
        for descriptor in self._spare:
            with contextlib.suppress(OSError):
                os.close(descriptor)
        run = functools.partial(self._safety.run, once=True)
        while self._undo:
            name, undo = self._undo.pop()
            run(f"{name} clean-up", undo)
        run("heartbeat", self._beat)
        if self._recorder:
            run("record clean-up", self._recorder.end)
        interrupted = isinstance(error, KeyboardInterrupt)
        state: State = "interrupted" if interrupted else "failed" if error else "finished"
        state = "stopped" if self._ended_by_stop(error) else state
        run("stderr", lambda: self._hidden.pass_on(final=True))
        if state == "failed":
            run("loader", lambda: teardown.await_deaths(self._tap.tracks))
        if error is None and self._safety.read("rules", self._is_uneventful, False):
            self._tap.release()
            return Report(state=state)
        run("rules", lambda: self._assess(state, error))
        if self._collector.progress:  # so the notebook has moved on from any earlier stop
            current.stopped_runs.clear()
        if state == "stopped" or (error is not None and self.report.alarms):
            run("save", lambda: self._offer_save(error))
            if interrupted or state == "stopped" or not self.options.observe:
                run("teardown", lambda: teardown.retire_failed(self._tap.tracks, self.report.alarms))
        if interrupted and (self.report.alarms or not self.options.observe):
            run("teardown", lambda: teardown.retire_interrupted(self._tap.tracks))
        run("release", self._tap.release)
        self.report = replace(self.report, state=state)
        self.publish()
        return self.report

    def _ended_by_stop(self, error: BaseException | None) -> bool:
        """A sweep may catch the stop and go on. In a child, multiprocessing catches it and exits."""
        if any(isinstance(each, TrainingStopped) for each in chain(error)):
            return True
        whole_child = self._setting.program is not None and not self._setting.one_block
        return whole_child and self._stopped_at == self._collector.progress

    def _is_uneventful(self) -> bool:
        """True of most cells under `auto`: it ended before the first look, and nobody will see its report."""
        stderr = self._hidden.folder
        told = self.surface.wants_report or self.report.elapsed or stderr.errors or stderr.asserts
        return not told and self._collector.saw_nothing

    def stacks(self) -> Evidence:
        """Evidence with the stack of every live worker that answers in time. Blocks until then."""
        self._asked_for_stacks = True
        deadline = time.monotonic() + STACKS_S
        try:
            while current.guard is self and time.monotonic() < deadline:
                time.sleep(TICK_S / 2)
                if has_stacks(self._assessor.evidence):
                    break
            return self._assessor.evidence
        finally:
            self._asked_for_stacks = False

    def _tick(self) -> float:
        commands = self._commands
        self._safety.run("heartbeat", self._beat)
        self._safety.run("stderr", self._hidden.pass_on)
        due = self._safety.read("gauge", lambda: self._assessor.wants_look(self.options.timeout), True)
        asked = self._asked_to_stop or self._asked_for_stacks or bool(commands and commands.has_mail)
        if due or asked or self.report.alarms:
            self._look()
        return CALM_TICK_S if self._assessor.pace.calm and not (asked or self.report.alarms) else TICK_S

    def _look(self) -> None:
        commands = self._commands
        position = self._safety.read("position", self._position, object())  # which matches no place
        self._collector.wants_stacks = self._asked_for_stacks or bool(commands and commands.wants_stacks)
        self._safety.run("rules", lambda: self._assess("running", None))
        self.publish()
        if commands:
            self._safety.run("mailbox", lambda: commands.serve(self._assessor.evidence))
        if self._asked_to_stop:
            self._safety.run("stop", lambda: self._stop(next(iter(self.report.alarms), None), None))
        elif (finding := self._assessor.reason_to_stop) and not self.options.observe:
            self._safety.run("stop", lambda: self._stop(finding, position))

    def _beat(self) -> None:
        if self._recorder:
            self._recorder.beat(self._setting.leaving())

    def _assess(self, state: State, error: BaseException | None) -> None:
        self.report = self._assessor.assess(state, error, self.options.timeout, self._hidden.folder)

    def publish(self) -> None:
        self.report = replace(self.report, notices=self._safety.notices, noise=self._hidden.folder.noise)
        self._safety.run("display", lambda: self.surface.show(self.report))
        if recorder := self._recorder:
            self._safety.run("record", lambda: recorder.write(self.report, self._assessor.evidence))

    def _position(self) -> object:
        """Changes when the wait that a finding speaks of is over."""
        waits = [(t.key, t.wait) for t in self._tap.tracks if t.waiter == self._stopper.thread]
        return waits or self._collector.cell.position()

    def _stop_on_request(self) -> tuple[bool, str]:
        self._asked_to_stop = True
        return True, "Stopping the cell. Your variables are kept."

    def _recover_on_request(self) -> tuple[bool, str]:
        if not any(finding.loader in self._tap.repairs.by_track for finding in self.report.alarms):
            return False, "Only the workers of a map-style dataset that began under a guard can be replaced."
        self.options = replace(self.options, recover=True, observe=False)
        return True, "Recovery is on for the rest of this cell."

    def _stop(self, finding: Finding | None, position: object) -> None:
        """With no `position`, the user asked for it, and it happens wherever the cell is."""
        now = time.monotonic()
        if now - self._fired_at < _FIRE_EVERY_S:
            return
        self._fired_at, self._fires = now, self._fires + 1
        if self._stopper.is_held_up:  # on Windows, only their end ends a wait for processes
            self._end_children(finding)
        if self._fires == _FIRES_BEFORE_SAYING_SO:
            self._safety.notify("nbguard cannot stop this cell inside a native call. Restart the kernel.")

        def deliver() -> str:
            self._stopped_at = self._collector.progress
            self._fires, self._asked_to_stop = 0, False
            if finding:
                self._assessor.ledger.pin(finding, self._assessor.clock.now, self._stopped_at)
            self._safety.run("teardown", lambda: self._end_children(finding), once=True)
            reasons = ["Stopped at your request."] if position is None else []
            return " ".join([*reasons, *([f"{finding.title} [{finding.code}]"] if finding else [])])

        self._stopper.fire(lambda: current.guard is self and position in (None, self._position()), deliver)

    def _end_children(self, finding: Finding | None) -> None:
        """Those that the cell is waiting for, and ranks that are stuck. A job in the background goes on."""
        stuck = finding is not None and finding.code == "rank-stuck"
        self._collector.ranks.end(awaited_processes(self.thread), every_rank=stuck)

    def _offer_save(self, error: BaseException | None) -> None:
        frames = self._collector.user_frames(error) if error else []
        wanted = self._setting.cell and self.report.findings and not self.report.findings[0].restart
        if fix := wanted and save_fix(self._setting.namespace, frames):
            root, *rest = self.report.findings
            self.report = replace(self.report, findings=(replace(root, fixes=(*root.fixes, fix)), *rest))
