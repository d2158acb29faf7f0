"""What ends a run from outside: its time limit, Ctrl-C, and SIGTERM."""

from __future__ import annotations

import math
import signal
import time
from types import FrameType

from nbguard.hooks import registry
from nbguard.hooks.installer import Installer
from nbguard.model.units import duration
from nbguard.runner.outcome import ExitCode


class Orders:
    def __init__(self, began: float, max_time: float | None) -> None:
        self.interrupts = 0
        self._max_time = max_time or math.inf
        self._deadline = began + self._max_time
        self._is_terminated = False

    def listen(self, hooks: Installer) -> None:
        hooks.install(registry.RUNNER_SIGNALS, signal.SIGINT, self._on_interrupt)
        for name in ("SIGTERM", "SIGHUP", "SIGBREAK"):
            number = getattr(signal, name, None)
            if number and signal.getsignal(number) != signal.SIG_IGN:  # nohup has it ignored
                hooks.install(registry.RUNNER_SIGNALS, number, self._on_termination)

    def _on_interrupt(self, number: int, frame: FrameType | None) -> None:
        self.interrupts += 1

    def _on_termination(self, number: int, frame: FrameType | None) -> None:
        self._is_terminated = True

    @property
    def ending(self) -> ExitCode | None:
        """Why the run is to end now, if it is."""
        if self.interrupts:
            return ExitCode.INTERRUPTED
        if self._is_terminated:
            return ExitCode.TERMINATED
        if time.monotonic() >= self._deadline:
            return ExitCode.OUT_OF_TIME
        return None

    def words(self, ending: ExitCode) -> str:
        if ending is ExitCode.INTERRUPTED:
            return "Interrupted by Ctrl-C"
        if ending is ExitCode.TERMINATED:
            return "Told to end by a signal"
        return f"Out of time: the --max-time of {duration(self._max_time)} is over"
