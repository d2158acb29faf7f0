"""Put SIGTERM off until a checkpoint has been taken, and then let it do what it would have done.

    SIGTERM ──► the handler, in the main thread ──► a thread that waits for the copy ──► SIGTERM again
        └─────► the listener, through a socket ────────┘

Python runs a handler only between two instructions. So without the listener, a process that is in a long
native call would no longer die of the signal.
"""

from __future__ import annotations

import _thread
import contextlib
import os
import signal
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from nbguard.checkpoint.keeper import Keeper
from nbguard.checkpoint.status import Note
from nbguard.hooks import registry
from nbguard.hooks.installer import Installer, install_for_good

_BOUNDARY_S = 10.0  # for the step to end. By default SLURM sends SIGKILL 30 s after SIGTERM
_WRITING_S = 120.0
_RECORD_S = 2.0  # for the flight record to hear of the copy
_POLL_S = 0.01
_SAVED = "The job got SIGTERM, so nbguard took a checkpoint."
_SENDER = struct.Struct("iII")  # a message's pid, uid and gid


class Termination:
    """A SIGTERM handler that stands in front of the one that was there."""

    def __init__(self, keeper: Keeper) -> None:
        self.is_owed = False  # the signal has come, and has not been passed on yet
        self._keeper = keeper
        self.recorded_notes: tuple[str, ...] = ()  # on checkpoints, in the latest report that was published
        self._came_at = 0.0  # Unix time
        self._pid = os.getpid()
        self._former: Any = None
        self._may_pass = False
        self._hooks = Installer()
        self._held_deaths = Installer()
        self._during_forks: dict[int, Installer] = {}  # by thread
        self._sender: socket.socket | None = None

    def take(self) -> None:
        """Install the handler. Call this when a training begins, since the cell may have set its own."""
        if sys.platform == "win32" or threading.current_thread() is not threading.main_thread():
            return
        if self._is_in_front() or self.is_owed:
            return
        self._remove()
        former = signal.getsignal(signal.SIGTERM)
        if former in (None, signal.SIG_IGN) or former == self._handle:  # None is a native library's
            return
        self._former = former
        self._hooks.install(registry.FORK_HOLDS_TERMINATION, "before", self._before_fork)
        self._hooks.install(registry.FORK_HOLDS_TERMINATION, "after_in_parent", self._after_fork)
        self._hooks.install(registry.FORK_HOLDS_TERMINATION, "after_in_child", self._in_the_child)
        self._hooks.install(registry.TERMINATION, signal.SIGTERM, self._handle)
        if former == signal.SIG_DFL:
            with contextlib.suppress(OSError):  # no descriptor is left
                self._start_listener()

    def give_back(self) -> None:
        """Put the former handler back, and pass on a signal that is still owed."""
        was_owed = self.is_owed
        self.is_owed = False
        self._remove()
        if was_owed and callable(self._former):  # it may raise, which must not cut the guard's end short
            threading.Timer(_POLL_S, _signal_main_thread).start()
        elif was_owed:
            signal.raise_signal(signal.SIGTERM)

    def await_owed(self) -> None:
        """After a copy, keep the training at its boundary until the signal has been passed on."""
        _wait_while(lambda: self.is_owed, _RECORD_S + 1)

    def _remove(self) -> None:
        self._hooks.remove()
        self._held_deaths.remove()
        if sender := self._sender:
            self._sender = None
            if os.getpid() == self._pid:
                with contextlib.suppress(OSError):
                    sender.send(b"")  # which ends the listener
            sender.close()

    def _is_in_front(self) -> bool:
        return bool(signal.getsignal(signal.SIGTERM) == self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        __tracebackhide__ = True
        if not self._is_in_front():  # a later handler, such as Lightning's, calls the one that it found
            self._keeper.context.is_urgent = True
            if callable(self._former):
                self._former(number, frame)
        elif self._may_pass or os.getpid() != self._pid or not self._hooks:
            self._may_pass = False
            self.is_owed = False
            self._held_deaths.remove()
            if callable(self._former):
                self._former(number, frame)
            else:
                _die()
        else:
            self._hold_deaths()
            if self._begin():
                _thread.start_new_thread(self._pass_on_after_a_copy, ())  # a Thread would take a lock

    def _hold_deaths(self) -> None:
        """Keep torch from raising in mid-step, or in mid-copy, for workers that got the same signal."""
        if sys.platform != "win32" and callable(signal.getsignal(signal.SIGCHLD)) and not self._held_deaths:
            self._held_deaths.install(registry.WORKER_DEATHS, signal.SIGCHLD, lambda number, frame: None)

    def _begin(self) -> bool:
        """Ask for a copy. Return False if this signal has done so already."""
        if self.is_owed:
            return False
        self.is_owed = True
        self._came_at = time.time()
        self._keeper.context.is_urgent = True
        return True

    def _pass_on_after_a_copy(self) -> None:
        keeper = self._keeper
        context = keeper.context
        _wait_while(lambda: context.is_urgent and keeper.is_training, _BOUNDARY_S)
        _wait_while(lambda: context.is_working or context.writer.is_busy, _WRITING_S)
        if context.status.read().at >= self._came_at:
            context.status.note(Note.SIGTERM, _SAVED)
            _wait_while(lambda: _SAVED not in self.recorded_notes, _RECORD_S)
        if not self.is_owed:  # the cell has ended meanwhile
            return
        if callable(self._former):
            self._may_pass = True
            _signal_main_thread()
        else:
            _die()

    def _start_listener(self) -> None:
        if sys.platform == "linux":
            self._sender, receiver = socket.socketpair(type=socket.SOCK_DGRAM)
            self._sender.setblocking(False)
            receiver.setblocking(True)
            receiver.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
            self._hooks.install(registry.SIGNAL_WAKEUP, self._sender.fileno())
            threading.Thread(
                target=self._listen, args=[receiver], name="nbguard-sigterm", daemon=True
            ).start()

    def _listen(self, receiver: socket.socket) -> None:
        if sys.platform != "linux":
            return
        with receiver, contextlib.suppress(OSError):
            while True:
                numbers, notes, _, _ = receiver.recvmsg(1, socket.CMSG_SPACE(_SENDER.size))
                if not numbers:
                    return
                # A child that native code has forked still writes its own signals here.
                is_ours = any(_SENDER.unpack(data)[0] == self._pid for _, _, data in notes)
                if numbers[0] == signal.SIGTERM and is_ours and self._is_in_front() and self._begin():
                    self._pass_on_after_a_copy()

    def _before_fork(self) -> None:
        """Make a SIGTERM for the child wait until it has its own handler. Else Python would drop it."""
        blocked = self._during_forks[threading.get_ident()] = Installer()
        blocked.install(registry.TERMINATION_BLOCKED, signal.SIGTERM)

    def _after_fork(self) -> None:
        if blocked := self._during_forks.pop(threading.get_ident(), None):
            blocked.remove()

    def _in_the_child(self) -> None:
        self.is_owed = False
        try:
            self._remove()
        finally:
            self._after_fork()


def _wait_while(condition: Callable[[], bool], longest_s: float) -> None:
    deadline = time.monotonic() + longest_s
    while condition() and time.monotonic() < deadline:
        time.sleep(_POLL_S)


def _signal_main_thread() -> None:
    if sys.platform != "win32":
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _die() -> None:
    install_for_good(registry.TERMINATION_DEFAULT, signal.SIGTERM)
    signal.raise_signal(signal.SIGTERM)
