"""Raise TrainingStopped in the cell's thread, wherever it is waiting."""

from __future__ import annotations

import ctypes
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import ClassVar

from nbguard.agent.facts import describe
from nbguard.hooks import registry
from nbguard.hooks.installer import Installer
from nbguard.log import optional
from nbguard.probes.sources import Sources
from nbguard.run.interrupts import must_wait


class TrainingStopped(BaseException):
    """nbguard ended the cell. Not an Exception, so that a retry loop cannot swallow it."""

    __module__ = "nbguard"
    # An exception that is set from another thread is given as a class, with no arguments.
    _messages: ClassVar[dict[int, Callable[[], str]]] = {}

    sources: ClassVar[Sources] = Sources()  # of the latest guard

    def __init__(self, *args: object) -> None:
        if not args and (message := self._messages.pop(threading.get_ident(), None)):
            args = (message(),)
        super().__init__(*args)

    def _render_traceback_(self) -> list[str]:
        """Return the lines that IPython shows in place of twenty frames of torch and multiprocessing."""
        own = [frame for frame in self.sources.frames(describe(self).frames) if frame.origin == "user"]
        # Under %%time or %%capture, the cell's first frame is only that magic's line.
        written = [frame for frame in own if not frame.source.startswith("%%")]
        lines = [f"  stopped at line {frame.line}: {frame.source}" for frame in written[:1]]
        return [f"\x1b[31mTrainingStopped\x1b[39m: {self}", *lines]


class Stopper:
    """Raises `TrainingStopped` in the thread that made it, by a signal or else as an async exception."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self._native = threading.get_native_id()
        self._pid = os.getpid()
        self._pending: Callable[[FrameType | None], str | None] | None = None
        self._signal = 0
        self._hooks = Installer()

    def arm(self) -> None:
        """Install the stop signal's handler, if the cell runs in the main thread on POSIX.

        There a signal wakes the thread from almost any wait. Everywhere else it needs `_wake`.
        """
        if sys.platform != "win32" and threading.current_thread() is threading.main_thread():
            number = signal.SIGRTMIN + 7 if sys.platform == "linux" else signal.SIGURG
            if signal.getsignal(number) is not None:
                self._hooks.install(registry.STOP_SIGNAL, number, self._on_signal)
                self._signal = number

    @property
    def is_held_up(self) -> bool:
        """Whether the exception is set, and the thread is in a call that has not returned to raise it."""
        return self.thread in TrainingStopped._messages

    def disarm(self) -> None:
        self._pending = None
        if TrainingStopped._messages.pop(self.thread, None):
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self.thread), None)
        self._signal = 0
        self._hooks.remove()

    def fire(self, still_wanted: Callable[[FrameType | None], bool], deliver: Callable[[], str]) -> None:
        """Raise the exception in the cell's thread, if `still_wanted` says so.

        `still_wanted` is given the frame that a signal has interrupted, if one has. `deliver` runs in the
        cell's thread as the exception is made, and returns its message.
        """
        if sys.platform != "win32" and self._signal and signal.getsignal(self._signal) == self._on_signal:
            self._pending = lambda frame: deliver() if still_wanted(frame) else None
            signal.pthread_kill(self.thread, self._signal)
        elif still_wanted(None):
            frame = sys._current_frames().get(self.thread)
            TrainingStopped._messages[self.thread] = deliver
            exception = ctypes.py_object(TrainingStopped)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self.thread), exception)
            self._wake(frame)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        __tracebackhide__ = True
        pending = self._pending
        self._pending = None
        if not pending or os.getpid() != self._pid or must_wait(frame):  # the watchdog will fire again
            return
        if (message := pending(frame)) is not None:
            raise TrainingStopped(message)

    def _wake(self, frame: FrameType | None) -> None:
        """End the call that the thread is in, since the exception is raised only at its next bytecode."""
        if sys.platform == "win32":
            kernel32 = ctypes.WinDLL("kernel32")
            kernel32.OpenThread.restype = ctypes.c_void_p
            handle = ctypes.c_void_p(kernel32.OpenThread(1, False, self._native))  # THREAD_TERMINATE
            kernel32.CancelSynchronousIo(handle)
            kernel32.CloseHandle(handle)
        with optional("Waking the cell's thread"):
            if frame is None:
                return
            if frame.f_code is threading.Condition.wait.__code__:
                frame.f_locals["waiter"].release()
                return
            for caller, _ in traceback.walk_stack(frame):
                if caller.f_code.co_name == "_try_get_data":
                    queue = caller.f_locals["self"]._data_queue
                    queue.cancel_join_thread()
                    queue.put((None, None))  # as torch wakes its own pin-memory thread
