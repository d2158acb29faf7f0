"""One guard, from the start of a cell or `with` block to its end.

A guard opens the observers and actions, has the watchdog thread tick while the cell runs, and makes the
last report. A cell that is not guarded gets a plain guard, which only keeps the flight record.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from nbguard.actions.action import Action, Handler
from nbguard.actions.actions import ACTIONS
from nbguard.actions.between_steps import BetweenSteps
from nbguard.actions.commands import STACKS_S, has_stacks
from nbguard.actions.stopper import TrainingStopped
from nbguard.agent.facts import chain
from nbguard.checkpoint.position import hook
from nbguard.children import traps
from nbguard.gather.observer import Observer
from nbguard.gather.observers import OBSERVERS
from nbguard.guarding.assessment import Assessor, each, through
from nbguard.guarding.pace import CALM_TICK_S, TICK_S
from nbguard.guarding.recorder import PlainRecorder, Recorder
from nbguard.guarding.resources import Resources
from nbguard.hooks.installer import Installer
from nbguard.loader.launch import Wiring
from nbguard.loader.slots import Slots
from nbguard.loader.tap import Tap
from nbguard.model.evidence import Evidence
from nbguard.model.report import Report, State
from nbguard.probes.sources import Sources
from nbguard.run import current
from nbguard.run.cell_context import CellContext, Surface
from nbguard.run.fault_isolation import FaultIsolation
from nbguard.run.options import Options
from nbguard.run.scene import Scene

_SPARE_DESCRIPTORS = 4


class Guard:
    def __init__(
        self, options: Options, context: CellContext, resources: Resources, surface: Surface
    ) -> None:
        self.report: Report = Report()
        self._resources = resources
        self._undo = contextlib.ExitStack()
        faults = FaultIsolation()
        faults.run("record", "open", lambda: resources.open(context.system_root))
        record = resources.record
        relay = resources.relay
        steps = BetweenSteps(faults)
        wiring = Wiring(Slots(resources.new_slot), relay.pipe if relay and relay.captures else None)
        tap = Tap(wiring, faults.notify, record.journal.words if record else None, steps.queue)
        sources = TrainingStopped.sources = Sources(context.known_cells)
        self.scene = scene = Scene(
            options=options,
            context=context,
            surface=surface,
            faults=faults,
            tap=tap,
            sources=sources,
            record=record,
            relay=relay,
            between_steps=steps.ask,
        )
        self._recorder: Recorder | None = None
        if record:
            self._recorder = PlainRecorder(record, scene) if context.plain else Recorder(record, scene)
        self._replaced = relay.replaced if relay else 0  # restarts of the companion before this guard
        commands: dict[str, Handler] = {}
        kinds = [kind for kind in OBSERVERS if kind.in_every_cell or not context.plain]
        made = (faults.attempt(kind.name, "open", functools.partial(kind, scene), None) for kind in kinds)
        self._observers = list(filter(None, made))
        self._actions = [] if context.plain else [kind(scene, commands) for kind in ACTIONS]
        self._assessor = Assessor(scene, self._observers, self._actions)
        self.configure(options)

    def configure(self, options: Options) -> None:
        self.scene.options = options
        each(self._actions, "configure", lambda action: action.configure())

    @contextlib.contextmanager
    def shared_with_this_thread(self, given: dict[str, Any]) -> Iterator[None]:
        """Let a `nbguard.guard()` block in another thread use this guard, with its own `workers`."""
        if given.keys() - {"workers"}:
            self.scene.faults.notify(
                "A guard in another thread can set only its workers while this one runs."
            )
        by_thread = self.scene.tap.override.workers_by_thread
        thread = threading.get_ident()
        with contextlib.ExitStack() as undo:
            if thread in by_thread:
                undo.callback(by_thread.__setitem__, thread, by_thread[thread])
            if "workers" in given:
                undo.callback(by_thread.pop, thread)
                by_thread[thread] = given["workers"]
            yield

    def start(self) -> None:
        scene = self.scene
        if scene.context.plain:
            current.guard = None
            current.recording = self
        else:
            current.guard = self
            current.recording = None
        if self._resources.trouble:
            scene.faults.notify(self._resources.trouble)
        if self._recorder:
            self._open("record", self._recorder.begin, self._recorder.close)
            self.report = self._named(self.report)
            if not scene.context.plain and (scene.context.program is None or scene.context.one_block):
                variables = Installer()
                self._undo.callback(variables.remove)
                traps.announce(str(self._recorder.folder), variables)
        parts: list[Action | Observer] = [*self._actions, *self._observers]
        for part in parts:
            self._open(part.name, part.open, part.close)
        if scene.context.program is not None:  # it may die before its first tick, and needs a name
            self._assess("running", None)
            self.publish()
        self._open("watchdog", self._start_watchdog, self._stop_watchdog)
        if not scene.context.plain:
            self._reserve_descriptors()

    def _reserve_descriptors(self) -> None:
        """Hold a few descriptors until the cell ends, so that a kernel with none left can still report."""
        with contextlib.suppress(OSError):
            for _ in range(_SPARE_DESCRIPTORS):
                close = functools.partial(os.close, os.open(os.devnull, os.O_RDONLY))
                self._undo.callback(self.scene.faults.run, "record", "close", close)

    def begin(self) -> None:
        """Let the actions begin. What they raise goes into the cell."""
        for action in self._actions:
            action.begin()

    def _open(self, name: str, do: Callable[[], object], undo: Callable[[], object]) -> None:
        self._undo.callback(self.scene.faults.run, name, "close", undo)
        self.scene.faults.run(name, "open", do)

    def _start_watchdog(self) -> None:
        thread = self._resources.watchdog.start(self._tick)
        if self._recorder:
            self._recorder.note_watchdog(thread)

    def _stop_watchdog(self) -> None:
        self._resources.watchdog.stop()
        self.scene.faults.ticking = False

    def note_interrupt(self) -> None:
        self.scene.interrupted_at = time.monotonic()
        if self._recorder:
            self._recorder.stamp_interrupt()

    def abandon(self) -> bool:
        """Let go of the parent's record in a forked child. Return whether the child may go on to train."""
        self.scene.running = False
        tap = self.scene.tap
        if self._recorder:
            self._recorder.abandon()
        hook.loops = hook.Passive()
        tap.after_backward = None
        is_worker = tap.starts_workers
        if is_worker:
            tap.close()  # the wrappers stay, since each page that a worker touches is copied
        else:
            tap.remove()
        return not is_worker

    def finish(self, error: BaseException | None) -> Report:
        """End the guard and return its last report. `error` is what ended the cell, if anything did."""
        if not self.scene.running:
            return self.report
        each(self._actions, "end", lambda action: action.end(error))
        current.guard = None
        current.recording = None
        self.scene.running = False
        try:
            self._undo.close()
            report = self.report if self.scene.context.plain else self._last_report(error)
            each(self._actions, "after_all", lambda action: action.after_all(report, error))
            return report
        finally:
            if self._recorder:
                self._recorder.end()

    def _stamp(self) -> float:
        """Stand in for `_tick` while the last report is made: only write the heartbeat."""
        if self._recorder:
            self.scene.faults.run("record", "beat", self._recorder.stamp)
        return CALM_TICK_S

    def _last_report(self, error: BaseException | None) -> Report:
        state = self._state_after(error)
        ended_at = round(time.time(), 1)
        # Most cells under `auto` end before the first assessment, and nobody will see their report.
        told = error or self.scene.surface.always or self.report.elapsed or self.scene.checkpoint()
        if not (told or any(observer.saw_something for observer in self._observers)):
            self.scene.tap.release()
            return self._named(Report(state=state))
        try:
            # The search for a bad sample takes seconds, in which the kernel must not look frozen.
            self.scene.faults.run("watchdog", "open", lambda: self._resources.watchdog.start(self._stamp))
            self._assess(state, error)
            report = replace(self.report, state=state, ended_at=ended_at)
            self.report = through(self._actions, "conclude", report, lambda a, last: a.conclude(last, error))
        finally:
            self._resources.watchdog.stop()
            self.scene.faults.run("loader observer", "release", self.scene.tap.release)
        self.publish()
        return self.report

    def _state_after(self, error: BaseException | None) -> State:
        """Return how the cell ended.

        A sweep may catch the stop and go on. In a child process, multiprocessing catches it and exits.
        """
        scene = self.scene
        whole_child = scene.context.program is not None and not scene.context.one_block
        raised = any(isinstance(link, TrainingStopped) for link in chain(error))
        if raised or (whole_child and scene.stopped_at == scene.progress.delivered):
            return "stopped"
        if isinstance(error, KeyboardInterrupt):
            return "interrupted"
        return "failed" if error else "finished"

    def stacks(self) -> Evidence:
        """Wait for the stack of every live worker that answers in time, and return the evidence with them."""
        deadline = time.monotonic() + STACKS_S
        asker = object()
        self.scene.stacks_wanted_by.add(asker)
        try:
            while self.scene.running and time.monotonic() < deadline:
                time.sleep(TICK_S / 2)
                evidence = self._assessor.evidence
                if has_stacks(evidence.kernel, evidence.loaders):
                    break
            return self._assessor.evidence
        finally:
            self.scene.stacks_wanted_by.discard(asker)

    def _tick(self) -> float:
        """Do one round of the watchdog's work. Return the seconds until the next."""
        faults = self.scene.faults
        faults.ticking = True
        rests = not self.report.alarms and faults.attempt("watchdog", "rest", self._assessor.may_rest, False)
        if self._recorder:
            faults.run("record", "beat", self._recorder.stamp if rests else self._recorder.beat)
        if rests:
            return CALM_TICK_S
        if faults.attempt("watchdog", "poll", self._assessor.is_due, True) or self.report.alarms:
            faults.run("record", "repair", self._repair)
            self._assess("running", None)
            self.publish()
            each(self._actions, "act", lambda action: action.act(self.report, self._assessor.evidence))
        return CALM_TICK_S if self._assessor.pace.calm and not self.report.alarms else TICK_S

    def _repair(self) -> None:
        """Make the flight record again if it was deleted, and tell the user if the companion has died."""
        notify = self.scene.faults.notify
        relay = self.scene.relay
        if self._recorder and self._resources.has_lost_its_record:
            try:
                self._recorder.restore()
                notify("nbguard's flight record was deleted, and has been made again.")
            except OSError as error:
                notify(f"nbguard has lost its flight record, so a crash would go unexplained. ({error})")
        elif relay and relay.replaced != self._replaced and relay.has_companion:
            notify("nbguard's helper process was ended, and has been started again.")
        elif relay and not relay.has_companion:
            notify("nbguard's helper process does not run, so it will see less of GPUs and of a crash.")

    def _assess(self, state: State, error: BaseException | None) -> None:
        assess = functools.partial(self._assessor.assess, state, error)
        self.report = self.scene.faults.attempt("watchdog", state, assess, self.report)

    def _named(self, report: Report) -> Report:
        """Return the report with the name that this run has in the record, and what its buttons need."""
        context = self.scene.context
        run = self._recorder.run if self._recorder else ""
        return replace(
            report,
            run=run,
            rerun=self.scene.options.rerun,
            rerun_of=context.rerun_of,
            kernel=context.kernel,
            cell_id=context.cell_id,
            cuda_is_dead=bool(current.context_killed_by),
        )

    def publish(self) -> None:
        """Show the latest report, and write it to the record."""
        faults = self.scene.faults
        self.report = report = self._named(replace(self.report, notices=faults.notices))
        faults.run("display", "show", lambda: self.scene.surface.show(report))
        if recorder := self._recorder:
            faults.run("record", "write", lambda: recorder.write(report, self._assessor.evidence))
