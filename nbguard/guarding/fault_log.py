"""Have faulthandler write the kernel's stacks to the record: on a crash, and on a signal."""

from __future__ import annotations

import faulthandler
import sys
import weakref

from nbguard.agent.stacks import has_foreign_runtime, stack_signal


class _Target:
    """faulthandler keeps this until someone points it elsewhere, which is how we can tell."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def fileno(self) -> int:
        return self._descriptor

    def flush(self) -> None:
        """Nothing is buffered."""


class FaultLog:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._target: weakref.ref[_Target] | None = None
        self.signal = 0

    def arm(self) -> None:
        if not faulthandler.is_enabled() and not has_foreign_runtime():
            target = _Target(self.descriptor)
            faulthandler.enable(target, all_threads=True)
            self._target = weakref.ref(target)
        if sys.platform != "win32":
            self.signal = stack_signal()
            faulthandler.register(self.signal, self.descriptor, all_threads=True)

    def disarm(self) -> None:
        if self._target and self._target() and not has_foreign_runtime():
            faulthandler.disable()
        self._target = None
        if sys.platform != "win32" and self.signal:
            faulthandler.unregister(self.signal)
            self.signal = 0


_standing: FaultLog | None = None


def keep_armed(descriptor: int) -> int:
    """From cell to cell, since disarming removes the handler that a library has put in since.

    Gives the signal that asks for stacks.
    """
    global _standing
    _standing = _standing or FaultLog(descriptor)
    _standing.arm()
    return _standing.signal


def stand_down(descriptor: int | None = None) -> None:
    """In a forked child, or before that descriptor is closed."""
    global _standing
    if _standing and descriptor in (None, _standing.descriptor):
        _standing.disarm()
        _standing = None
