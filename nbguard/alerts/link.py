"""The kernel's side of the pipe to its sender. Each note in the pipe is one line of JSON.

| Note | Says |
|---|---|
| `hello` | the kernel's pid, the name of its delayed message, and the folder for notices |
| `addresses` | where messages go from now on |
| `watch` | that a guarded cell runs, as a `Watch` |
| `closing` | that the cell is over, and its last report is being made |
| `end` | that the guard has ended, with the message to send, if any |
| `leave` | that the kernel is exiting in good order |
"""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
import uuid
from dataclasses import dataclass
from typing import Any

import psutil

from nbguard.alerts import launching, notices
from nbguard.alerts.addresses import Address
from nbguard.alerts.message import Message, Subject
from nbguard.companion.launching import resume
from nbguard.hooks import registry
from nbguard.hooks.installer import install_for_good
from nbguard.model import codec
from nbguard.probes.processes import ALERT_SENDER

_TRIES = 3  # after this many early deaths in a row, the sender is no longer replaced
_LASTING_S = 60.0  # a sender that lives for less has died early
_EXIT_S = 3.0  # the longest that an exit waits for the last message


@dataclass(frozen=True)
class Watch:
    """A guarded cell, as the sender needs to know it."""

    subject: Subject
    record: str  # the folder of its flight record, or "" if there is none
    began: float  # Unix time
    quiet_for: float  # the seconds at its start in which nothing is sent
    has_front_end: bool  # which ends the kernel when the user asks for a restart


class Link:
    """A process has one of these, and so one sender, for all of its guards."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.notices = notices.folder()
        self.has_alerted = False  # a cell has run for long enough, so the sender may have work at the exit
        self._name = f"nbguard-{uuid.uuid4().hex[:16]}"
        self._lock = threading.Lock()
        self._sender: psutil.Process | None = None
        self._pipe: tuple[int, ...] = ()  # the writing end is last
        self._started_at = 0.0
        self._failures = 0
        self._addresses: list[Address] = []
        self._watch: Watch | None = None
        install_for_good(registry.AWAIT_ALERTS, self._leave)

    def watch(self, watch: Watch, addresses: list[Address]) -> bool:
        """Have the sender follow a cell, starting one if need be. Return whether there is a sender.

        Call this again from time to time: it replaces a sender that has died, and passes on any change.
        """
        with self._lock:
            if not (self._sender and resume(self._sender)):
                self._start()
            if addresses != self._addresses:
                self._addresses = addresses
                self._write("addresses", urls=[address.url for address in addresses])
            if watch != self._watch:
                self._watch = watch
                self._write("watch", watch=codec.encode(watch))
            return self._sender is not None

    def closing(self) -> None:
        with self._lock:
            if self._watch:
                self._write("closing")

    def end(self, message: Message | None) -> None:
        with self._lock:
            if self._watch:
                self._watch = None
                self._write("end", message=codec.encode(message))

    def forget_addresses(self) -> None:
        with self._lock:
            if self._addresses:
                self._addresses = []
                self._write("addresses", urls=[])

    def _start(self) -> None:
        self._sender = None
        self._addresses = []
        self._watch = None
        if self._failures < _TRIES and time.monotonic() - self._started_at >= _LASTING_S:
            self._failures = 0
        if self._failures >= _TRIES:
            return
        self._failures += 1
        self._started_at = time.monotonic()
        former = self._pipe
        self._pipe = source, sink = os.pipe()
        for descriptor in former:
            os.close(descriptor)
        with contextlib.suppress(AttributeError, OSError):  # Windows has this from Python 3.12
            os.set_blocking(sink, False)
        with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError, psutil.Error):
            self._sender = psutil.Process(launching.detach(ALERT_SENDER, source))
        # Elsewhere the kernel keeps the reading end, so that it gets no SIGPIPE if the sender dies.
        if sys.platform == "win32":
            self._pipe = (sink,)
            os.close(source)
        self._write("hello", kernel=self.pid, name=self._name, notices=str(self.notices))

    def _write(self, kind: str, **facts: Any) -> None:
        """Write a note, or drop it if the pipe is full. The first newline ends one that was cut short."""
        if self._sender:
            with contextlib.suppress(OSError):
                os.write(self._pipe[-1], f"\n{json.dumps({'kind': kind, **facts})}\n".encode())

    def _leave(self) -> None:
        """Say that this exit is no death, and wait briefly: a job or a container ends with this process."""
        if os.getpid() != self.pid or self._sender is None:
            return
        self._write("leave")
        deadline = time.monotonic() + _EXIT_S
        with contextlib.suppress(KeyboardInterrupt):
            while self.has_alerted and resume(self._sender) and time.monotonic() < deadline:
                time.sleep(0.02)


_link: Link | None = None


def of_this_process() -> Link:
    global _link
    if _link is None or _link.pid != os.getpid():
        _link = Link()
    return _link
