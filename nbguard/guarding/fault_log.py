"""Have faulthandler write the kernel's stacks to the record: on a crash, and on a signal."""

from __future__ import annotations

import faulthandler
import sys
import weakref

from nbguard.agent.stacks import stack_signal

# These runtimes handle SIGSEGV as a matter of routine, and faulthandler would make each one fatal.
_HANDLE_THEIR_OWN = ("jpype", "jnius", "juliacall", "julia", "clr", "wasmtime")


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
        self._descriptor = descriptor
        self._target: weakref.ref[_Target] | None = None
        self.signal = 0

    def arm(self) -> None:
        if not faulthandler.is_enabled() and not _foreign_runtime():
            target = _Target(self._descriptor)
            faulthandler.enable(target, all_threads=True)
            self._target = weakref.ref(target)
        if sys.platform != "win32":
            self.signal = stack_signal()
            faulthandler.register(self.signal, self._descriptor, all_threads=True)

    def disarm(self) -> None:
        if self._target and self._target() and not _foreign_runtime():
            faulthandler.disable()
        self._target = None
        if sys.platform != "win32" and self.signal:
            faulthandler.unregister(self.signal)
            self.signal = 0


def _foreign_runtime() -> bool:
    return any(name in sys.modules for name in _HANDLE_THEIR_OWN)
