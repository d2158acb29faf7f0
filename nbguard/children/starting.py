"""Give an agent to each pool worker and Process as it starts, and what a spawned one needs from a cell."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from nbguard.agent import shipped, tasks
from nbguard.agent.labels import name_of
from nbguard.children import helpers, traps
from nbguard.children.helpers import HelperHandle
from nbguard.children.task_shipping import TaskShipment
from nbguard.loader import shipping
from nbguard.loader.launch import BootingName
from nbguard.loader.patches import Patches, Places
from nbguard.log import logger, optional
from nbguard.probes.sources import origin_of
from nbguard.record.slot import Slot

_METHODS = (
    ("BaseProcess", "start", "start"),
    ("BaseProcess", "terminate", "end"),
    ("BaseProcess", "kill", "end"),
)
_PLACES: Places = {"multiprocessing.process": _METHODS, "multiprocess.process": _METHODS}
_LOCKS = type(threading.Lock()), type(threading.RLock())
_SWEEP_EVERY_S = 0.02
_BRIEF_S, _BRIEF_TRIALS = 1.0, 4  # a guard of its own costs a child some 15 ms, which only such trials notice


def _start_method(process: Any, package: str) -> str:
    method = getattr(process, "_start_method", None)
    return str(method or sys.modules[f"{package}.context"]._default_context.get_start_method())


def _is_launched(process: Any) -> bool:
    """By torch's `start_processes`, whose own target takes the user's function as its first argument."""
    return getattr(vars(process).get("_target"), "__module__", None) == "torch.multiprocessing.spawn"


def _runs_the_users_work(process: Any, package: str, caller: str) -> bool:
    """A library's own processes, a DataLoader's among them, are that library's business."""
    if helpers.kind_of(process) != "process" or origin_of(caller) == "user":
        return True
    return _is_launched(process) and _start_method(process, package) == "fork"


def _held_locks() -> tuple[str, ...]:
    variables = list(shipped.main_namespace().items())
    return tuple(
        name for name, lock in variables if type(lock) in _LOCKS and repr(lock).startswith("<locked")
    )


class Starter:
    def __init__(self, new_slot: Callable[[], Slot | None], may_ship: Callable[[], bool]) -> None:
        self._new_slot, self._may_ship = new_slot, may_ship
        self.shipments: list[TaskShipment] = []
        self._pid, self._swept_at = os.getpid(), 0.0
        self._trials: collections.deque[tuple[float, HelperHandle]] = collections.deque(maxlen=16)
        self._spare: Slot | None = None
        wrappers = {"start": self._wrap_start, "end": _wrap_end}
        self._patches = Patches(_PLACES, wrappers, lambda error: logger.debug("No Process tap: %r", error))

    def install(self) -> None:
        self._patches.install()

    def remove(self) -> None:
        self._pid = 0  # a wrapper that someone has wrapped in turn stays
        self._patches.remove()
        self._trials.clear()
        spare, self._spare = self._spare, None
        if spare:
            spare.remove()

    def ship_to(self, queue: Any) -> TaskShipment | None:
        """To a spawned pool, by its queue of tasks, for as long as it runs. With None, to one Process."""
        known: Any = None if queue is None else shipping.standing.get(queue._writer)
        if known is None and not (self._may_ship() and shipping.in_a_notebook()):
            return None
        shipment: TaskShipment = known or TaskShipment()
        if queue is not None:
            shipping.standing[queue._writer] = shipment
            shipping.update_hook()
        if shipment not in self.shipments:
            self.shipments = [*self.shipments[-7:], shipment]
        return shipment

    def _wrap_start(self, stock: Any) -> Any:
        package = stock.__module__.partition(".")[0]

        def start(process: Any) -> None:
            __tracebackhide__ = True
            with contextlib.ExitStack() as undo:
                caller = sys._getframe(1).f_code.co_filename
                if os.getpid() == self._pid and _runs_the_users_work(process, package, caller):
                    with optional("Equipping a process"):
                        self._equip(process, package, undo)
                stock(process)

        start.__module__ = stock.__module__
        return start

    def _trials_are_brief(self) -> bool:
        ended = [(began, handle) for began, handle in list(self._trials) if handle.gone]
        brief = (not handle.died and handle.ended_at - began < _BRIEF_S for began, handle in ended)
        return len(ended) >= _BRIEF_TRIALS and all(brief)

    def _sweep(self) -> None:
        if time.monotonic() - self._swept_at > _SWEEP_EVERY_S:
            self._swept_at = time.monotonic()
            helpers.sweep()

    def _prepare_for_the_next(self) -> None:
        """While this trial runs, so that the cell does not wait for it."""
        self._sweep()
        if self._pid and not self._spare and len(helpers.living) < helpers.MOST_EQUIPPED:
            self._spare = self._new_slot()

    def _equip(self, process: Any, package: str, undo: contextlib.ExitStack) -> None:
        if process._popen is not None or "run" in vars(process):
            return
        kind, method = helpers.kind_of(process), _start_method(process, package)
        if brief := kind == "process" and method == "fork" and self._trials_are_brief():
            undo.callback(setattr, traps, "next_grace", 0)
            traps.next_grace = _BRIEF_S
        else:
            self._sweep()
        queue, pooled = None if kind == "process" else process._args[0], kind != "process"
        # joblib and multiprocess send definitions themselves.
        ships = package == "multiprocessing" and method in ("spawn", "forkserver")
        if ships and (shipment := self.ship_to(queue)):
            undo.enter_context(shipment.open())
        if len(helpers.living) >= helpers.MOST_KNOWN:
            return
        slot, self._spare = self._spare, None
        slot = slot or (self._new_slot() if len(helpers.living) < helpers.MOST_EQUIPPED else None)
        function = process._args[0] if _is_launched(process) else vars(process).get("_target")
        target = "" if pooled else name_of(function or type(process))
        held = _held_locks() if method == "fork" else ()

        known = [*process._args, *process._kwargs.values(), *shipped.main_namespace().values()] * (not pooled)
        channels = [each for each in known if str(type(each).__module__).startswith("multiprocess")]

        def enrol() -> None:
            if process._popen is None:  # it failed to start
                return slot.remove() if slot else None
            with optional("Enrolling a process"):
                handle = HelperHandle(process, kind, queue, slot)
                handle.target, handle.held_locks = target, held
                helpers.living[handle.pid] = handle
                handle.channels.update(channels)
                if not pooled:
                    self._trials.append((time.monotonic(), handle))
                if brief:
                    self._prepare_for_the_next()
            return None

        undo.callback(enrol)
        if slot and method == "fork":
            undo.callback(vars(process).pop, "run", None)
            vars(process)["run"] = functools.partial(tasks.run, slot, process, pooled)
        elif slot:
            undo.callback(setattr, process, "_name", process._name)
            process._name = name = BootingName(process._name)
            name.slot_path, name.helper = slot.path, (package, pooled)


def _wrap_end(stock: Any) -> Any:
    def end(process: Any) -> None:
        __tracebackhide__ = True
        with optional("Noting that a process is ended on purpose"):
            handle = helpers.living[process._popen.pid]
            handle.sent = 9 if stock.__name__ == "kill" else 15
            handle.dismiss()
        stock(process)

    return end
