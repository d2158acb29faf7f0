"""Evidence of the kernel itself: the cell's thread, the other threads, and child processes."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Collection
from dataclasses import replace

from nbguard.agent.facts import describe, frames_from, python_threads
from nbguard.model.code import Error, Thread
from nbguard.model.evidence import Process
from nbguard.probes import threads
from nbguard.probes.processes import ProcessProbe
from nbguard.probes.sources import origin_of
from nbguard.rules import waits
from nbguard.watch.loaders import Scene

_LOOK_AFTER_S, _LOOK_EVERY_S = 0.7, 0.7
_MOST_ERRORS = 8


def _expects_signal() -> bool:
    """An alarm is pending, or the user has a handler by which another program can wake the cell."""
    if sys.platform == "win32":
        return False
    handlers = map(signal.getsignal, (signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGIO))
    codes = filter(None, (getattr(handler, "__code__", None) for handler in handlers))
    return signal.getitimer(signal.ITIMER_REAL)[0] > 0 or any(
        origin_of(c.co_filename) == "user" for c in codes
    )


class CellObserver:
    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._probe = ProcessProbe(os.getpid(), 0.0, self._is_service)
        self._services: dict[int, bool] = {}
        self._threads: tuple[Thread, ...] = ()
        self._children: tuple[Process, ...] = ()
        self._looked_at = -_LOOK_EVERY_S
        self._marker: object = None
        self.rests = False  # it was last seen in a wait that never counts as a block, and is still there
        self.thread_errors: list[Error] = []
        self._former_hook = threading.excepthook

    def hook_threads(self) -> None:
        """A thread that dies is the usual reason why the cell's wait never ends."""
        self._former_hook, threading.excepthook = threading.excepthook, self._on_thread_error

    def unhook_threads(self) -> None:
        if threading.excepthook == self._on_thread_error:
            threading.excepthook = self._former_hook

    def _on_thread_error(self, args: threading.ExceptHookArgs) -> None:
        if isinstance(args.exc_value, Exception) and len(self.thread_errors) < _MOST_ERRORS:
            self.thread_errors.append(describe(args.exc_value, depth=0))
        self._former_hook(args)

    def position(self) -> object:
        """Changes whenever the cell's thread moves to another instruction."""
        frame = sys._current_frames().get(self._scene.thread)
        # Asked from the stop signal's handler, the answer is the place that the signal interrupted.
        if threading.get_ident() == self._scene.thread:
            while frame and frame.f_globals.get("__name__", "").startswith("nbguard.watch."):
                frame = frame.f_back
        return frame and (id(frame.f_code), frame.f_lasti)

    def with_a_person(self) -> bool:
        return waits.with_a_person(frames_from(sys._current_frames().get(self._scene.thread)))

    def note_movement(self, now: float, progress: int) -> object:
        """Between looks, so that a block is timed from its start."""
        marker = self.position(), progress
        self._probe.note(now, marker)
        self.rests = self.rests and marker == self._marker
        self._marker = marker
        return marker

    def observe(self, now: float, progress: int, workers: Collection[int], look: bool) -> Process:
        # The watchdog reads /proc all the time, so the kernel's I/O counters say nothing.
        process = self._probe.observe(now, (self.position(), progress), io=False)
        if not look and process.still_for < _LOOK_AFTER_S:
            self._threads = self._children = ()
            return process
        if not self._threads or now - self._looked_at >= _LOOK_EVERY_S:
            self._looked_at, self._threads = now, self.threads()
            blocked = any(t.role == "subject" and waits.kind_of(t) in waits.BLOCKING for t in self._threads)
            self.rests = not blocked
            self._children = self._probe.children(now, os.getpid(), but=workers) if look or blocked else ()
        return replace(
            process, threads=self._threads, children=self._children, expects_signal=_expects_signal()
        )

    def threads(self) -> tuple[Thread, ...]:
        known = [
            replace(
                thread,
                frames=self._scene.sources.frames(thread.frames),
                role="subject" if ident == self._scene.thread else "other",
            )
            for ident, thread in python_threads().items()
        ]
        return threads.all_threads(os.getpid(), known, os.getpid())

    def _is_service(self, native_id: int) -> bool:
        if native_id not in self._services:
            if len(self._services) > 1024:
                self._services.clear()
            ident = next((t.ident for t in threading.enumerate() if t.native_id == native_id), None)
            thread = python_threads().get(ident) if ident else None
            thread = thread or Thread(threads.native_name(os.getpid(), native_id))
            thread = replace(thread, frames=self._scene.sources.frames(thread.frames))
            self._services[native_id] = ident != self._scene.thread and threads.is_service(thread)
        return self._services[native_id]
