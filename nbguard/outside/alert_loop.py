"""The work of the sender of alerts: act on the kernel's notes, look at its cell, and pass messages on."""

from __future__ import annotations

import contextlib
import math
import queue
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from nbguard.alerts import notices, switch
from nbguard.alerts.addresses import Address
from nbguard.alerts.courier import Courier
from nbguard.alerts.link import Watch
from nbguard.alerts.message import Message, no_longer_heard_from
from nbguard.alerts.ration import Ration
from nbguard.alerts.switch import Activity
from nbguard.log import optional
from nbguard.model import codec
from nbguard.outside.alert_watch import CellWatch

_LOOK_EVERY_S = 1.0
_LAST_NOTES_S = 0.3  # how long the pipe is still read after the kernel has gone
_LONGEST_FAREWELL_S = 180.0  # for the last messages, with all of their tries

Note = dict[str, Any]


class Sender:
    def __init__(self, hello: Note) -> None:
        self._kernel: int = hello["kernel"]
        self._name: str = hello["name"]
        self._notices = Path(hello["notices"])
        self._couriers: dict[Address, Courier] = {}
        self._retired: list[Courier] = []
        self._ration = Ration()
        self._cell: CellWatch | None = None
        self._idle_since = -math.inf
        self._delayed: Message | None = None  # what a service is to send if the machine vanishes
        self._is_leaving = False

    def run(self, notes: queue.SimpleQueue[Note]) -> None:
        while not self._is_leaving and _lives(self._kernel):
            self._take_notes(notes, _LOOK_EVERY_S)
            with optional("A look at the kernel"):
                self._look(time.time())
        gone_at = time.time()
        self._take_notes(notes, _LAST_NOTES_S)
        if self._cell and not self._is_leaving:
            self._offer(self._cell.death(self._kernel, gone_at))
        self._ration.forget_alarms()
        self._send(self._ration.release(time.time()))
        self._set_addresses([])
        deadline = time.monotonic() + _LONGEST_FAREWELL_S
        while not all(courier.is_done for courier in self._retired) and time.monotonic() < deadline:
            time.sleep(0.02)

    def _take_notes(self, notes: queue.SimpleQueue[Note], seconds: float) -> None:
        """Act on the notes that come in this time, and on any that are waiting after it."""
        deadline = time.monotonic() + seconds
        with contextlib.suppress(queue.Empty):
            while not self._is_leaving:
                self._take(notes.get(timeout=max(0.0, deadline - time.monotonic())))

    def _take(self, note: Note) -> None:
        match note["kind"]:
            case "addresses":
                self._set_addresses([Address(url) for url in note["urls"]])
            case "watch":
                watch = codec.decode(Watch, note["watch"])
                if self._cell and self._cell.watch.began == watch.began:
                    self._cell.watch = watch
                else:
                    self._cell = CellWatch(watch)
            case "closing" if self._cell:
                self._cell.is_closing = True
            case "end":
                self._end(codec.decode(Message, note["message"]) if note["message"] else None)
            case "leave":
                self._is_leaving = True

    def _set_addresses(self, addresses: list[Address]) -> None:
        for address in self._couriers.keys() - addresses:
            courier = self._couriers.pop(address)
            courier.close()
            self._retired.append(courier)
        for address in addresses:
            if address not in self._couriers:
                self._couriers[address] = Courier(address, self._name, self._complain)

    def _complain(self, notice: str) -> None:
        notices.leave(self._notices, self._kernel, notice)

    def _end(self, message: Message | None) -> None:
        if message and message.event == "finished" and self._cell and self._cell.events.hangs:
            message = replace(message, lines=("The hang has cleared.", *message.lines))
        self._cell = None
        self._idle_since = time.time()
        if message is None:
            self._ration.forget_alarms()
        self._offer(message)

    def _look(self, now: float) -> None:
        cell = self._cell
        activity = Activity(idle_for=0 if cell else abs(now - self._idle_since))
        if cell:
            with optional("A look at the cell"):
                self._offer(cell.look(now))
        if cell and cell.may_alert(now):
            activity = replace(activity, running_for=now - cell.watch.began)
            within = f"{switch.DELAY_S // 60} min"
            self._delayed = no_longer_heard_from(cell.watch.subject, cell.report, within)
        self._send(self._ration.due(now, activity.idle_for))
        for courier in self._couriers.values():
            courier.outlook = activity, self._delayed

    def _offer(self, message: Message | None) -> None:
        if message:
            self._send(self._ration.offer(message, time.time()))

    def _send(self, message: Message | None) -> None:
        if message:
            for courier in self._couriers.values():
                courier.send(message)


def _lives(kernel: int) -> bool:
    try:
        return psutil.Process(kernel).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    except (psutil.Error, OSError):
        return True
