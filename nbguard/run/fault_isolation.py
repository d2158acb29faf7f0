"""A fault in nbguard switches off that one step of that one part, says so once, and lets the rest go on."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from nbguard.log import logger

T = TypeVar("T")

_STRIKES = 3  # in a row, so that one torn reading switches nothing off


class FaultIsolation:
    def __init__(self) -> None:
        self.ticking = False  # else there will be no second try, and a fault is told of straight away
        self.any_off = False
        self._notices: dict[str, str] = {}
        self._strikes: dict[tuple[str, str], int] = {}

    @property
    def notices(self) -> tuple[str, ...]:
        return tuple(self._notices.values())

    def notify(self, notice: str) -> None:
        """Notices that differ only in their bracketed detail count as one."""
        self._notices.setdefault(notice.partition("(")[0], notice)

    def run(self, name: str, step: str, call: Callable[[], object]) -> None:
        self.attempt(name, step, call, None)

    def attempt(self, name: str, step: str, call: Callable[[], T], fallback: T) -> T:
        """The call's result, or `fallback` if it fails or is off."""
        strikes = self._strikes.get((name, step), 0)
        if strikes >= _STRIKES:
            return fallback
        try:
            result = call()
        except Exception as error:
            # Then the host is at a limit, which is for the diagnoses to report.
            at_a_limit = isinstance(error, MemoryError) or (isinstance(error, OSError) and step != "open")
            self._strikes[name, step] = strikes = (
                strikes if at_a_limit else strikes + 1 if self.ticking else _STRIKES
            )
            (logger.warning if strikes >= _STRIKES else logger.debug)(
                "The %s failed in %s", name, step, exc_info=True
            )
            if strikes >= _STRIKES:
                frame, self.any_off = traceback.extract_tb(error.__traceback__)[-1], True
                where = f"{Path(frame.filename).name}:{frame.lineno}"
                self.notify(f"nbguard's {name} is off; the run goes on. ({error!r} at {where})")
            return fallback
        if strikes:
            del self._strikes[name, step]
        return result
