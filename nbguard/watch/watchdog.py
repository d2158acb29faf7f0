"""The thread that ticks."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable

TICK_S = 0.2

# A fork waits for the tick in progress, so that no child inherits a lock that the watchdog holds.
_ticking = threading.RLock()
_held_for_fork = threading.local()


def _before_fork() -> None:
    _held_for_fork.held = _ticking.acquire(timeout=1)


def _after_fork_in_parent() -> None:
    if getattr(_held_for_fork, "held", False):
        _held_for_fork.held = False
        _ticking.release()


def _after_fork_in_child() -> None:
    global _ticking
    _ticking = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
    )


class Watchdog:
    def __init__(self, tick: Callable[[], None]) -> None:
        self._tick = tick
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._run, name="nbguard-watchdog", daemon=True)
        # A debugger that paused this thread would see nothing wrong, but would show it to the user.
        vars(self._thread).update(pydev_do_not_trace=True, is_pydev_daemon_thread=True)

    def start(self) -> int:
        """Gives the thread's native id."""
        self._thread.start()
        return self._thread.native_id or 0

    def stop(self) -> None:
        self._done.set()
        if self._thread.ident is not None:
            self._thread.join(5)
        del self._tick

    def _run(self) -> None:
        while not self._done.wait(TICK_S):
            with _ticking:
                self._tick()
