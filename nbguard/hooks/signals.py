"""Hooks on the delivery of signals, beyond their handlers."""

from __future__ import annotations

import ctypes
import signal
import sys

from nbguard.hooks.hook import Change, Hook


class WakeupDescriptor(Hook[[int]]):
    """Have Python write each signal's number to a descriptor, unless somebody else has asked for that.

    It does so at once, even while the main thread is in a native call and cannot run a handler.
    """

    def change(self, ours: int) -> Change:
        def apply() -> None:
            theirs = signal.set_wakeup_fd(ours, warn_on_full_buffer=False)
            if theirs != -1:
                signal.set_wakeup_fd(theirs)

        def undo() -> None:
            current = signal.set_wakeup_fd(-1)
            if current not in (ours, -1):
                signal.set_wakeup_fd(current)

        return Change(apply, undo)


class DefaultAction(Hook[[int]]):
    """Give a signal its default action for good. Unlike `signal.signal`, this works in any thread."""

    def change(self, number: int) -> Change:
        prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)
        set_action = prototype(("PyOS_setsig", ctypes.pythonapi))
        return Change(lambda: set_action(number, None))


class BlockedSignal(Hook[[int]]):
    """Make a signal wait, in the calling thread and in a child that it forks."""

    def change(self, number: int) -> Change:
        blocked_by_us: list[int] = []

        def apply() -> None:
            if sys.platform != "win32" and number not in signal.pthread_sigmask(signal.SIG_BLOCK, [number]):
                blocked_by_us.append(number)

        def undo() -> None:
            if sys.platform != "win32" and blocked_by_us:
                signal.pthread_sigmask(signal.SIG_UNBLOCK, [blocked_by_us.pop()])

        return Change(apply, undo)
