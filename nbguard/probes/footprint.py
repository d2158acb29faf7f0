"""The memory that a process and its helpers take together. Their resident sizes overlap in shared pages."""

from __future__ import annotations

import contextlib
import time

import psutil

# To read what is shared walks every page, so the pause after a reading is a multiple of its cost.
_PAUSE = 4000
_URGENT_PAUSE = 200
_CHANGED = 0.25


class Footprint:
    def __init__(self) -> None:
        self._shared: dict[int, int] = {}  # by pid: its resident bytes that another already accounts for
        self._overlap = 0.0  # the same, as a share, for one that has not been read
        self._read_at = 0.0
        self._cost = 0.0
        self._resident = 0

    def total(self, now: float, root: tuple[int, int], others: dict[int, int], urgent: bool = False) -> int:
        """`root` and `others` are pids with their resident bytes. Growth between readings counts in full."""
        resident = sum(others.values())
        urgent |= abs(resident - self._resident) > _CHANGED * self._resident
        if resident and now - self._read_at >= self._cost * (_URGENT_PAUSE if urgent else _PAUSE):
            began = time.thread_time()
            self._read(root[0], others)
            self._read_at = now
            self._cost = time.thread_time() - began
            self._resident = resident
        self._shared = {
            pid: self._shared.get(pid, int(self._overlap * rss)) for pid, rss in others.items() if rss
        }
        return root[1] + max(0, resident - sum(self._shared.values()))

    def _read(self, root: int, others: dict[int, int]) -> None:
        """Linux divides each page among its users. Elsewhere, only a process's private pages are known."""
        found = {}
        for pid in (root, *others):
            with contextlib.suppress(psutil.Error, OSError):
                memory = psutil.Process(pid).memory_full_info()
                own = getattr(memory, "pss", memory.rss if pid == root else memory.uss)
                found[pid] = memory.rss, memory.rss - own
        _, lent = found.pop(root, (0, 0))
        if resident := sum(rss for rss, _ in found.values()):
            self._shared = {pid: shared + lent * rss // resident for pid, (rss, shared) in found.items()}
            self._overlap = min(1.0, sum(self._shared.values()) / resident)
