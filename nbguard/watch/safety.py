"""A fault in nbguard switches off that one probe, says so once, and lets the training go on."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

_STRIKES = 3  # in a row, so that one torn reading does not cost a probe


class Safety:
    def __init__(self) -> None:
        self._notices: dict[str, str] = {}
        self._strikes: dict[str, int] = {}

    @property
    def notices(self) -> tuple[str, ...]:
        return tuple(self._notices.values())

    def notify(self, notice: str) -> None:
        """Notices that differ only in their bracketed detail count as one."""
        self._notices.setdefault(notice.partition("(")[0], notice)

    def run(self, name: str, probe: Callable[[], object], *, once: bool = False) -> None:
        """`once`: there will be no second try, so a failure is reported straight away."""
        self.read(name, probe, None, once=once)

    def read(self, name: str, probe: Callable[[], T], fallback: T, *, once: bool = False) -> T:
        """As `run`, giving the probe's result, or `fallback` if it fails or is off."""
        if self._strikes.get(name, 0) >= _STRIKES:
            return fallback
        try:
            result = probe()
            self._strikes[name] = 0
            return result
        except Exception as error:
            if isinstance(error, (OSError, MemoryError)) and not once:
                return fallback  # the host is at a limit, which is for the rules to report
            self._strikes[name] = self._strikes.get(name, 0) + 1
            if once or self._strikes[name] >= _STRIKES:
                frame = traceback.extract_tb(error.__traceback__)[-1]
                where = f"{Path(frame.filename).name}:{frame.lineno}"
                self.notify(f"nbguard's {name} probe is off; the run goes on. ({error!r} at {where})")
            return fallback
