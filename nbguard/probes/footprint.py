"""Estimate the memory that a process and its children use together.

Adding up their resident sizes would count each shared page several times.
"""

from __future__ import annotations

import contextlib
import time

import psutil

# Reading what is shared walks every page, so the pause after a reading is its cost times one of these.
_PAUSE = 4000
_URGENT_PAUSE = 200

_CHANGED = 0.25  # if the resident size changes by this fraction, a new reading is urgent


class Footprint:
    def __init__(self) -> None:
        self._shared: dict[int, int] = {}  # by pid: resident bytes that are counted for another process
        self._overlap = 0.0  # the shared fraction, which is assumed for a process that has not been read
        self._not_private: dict[int, int] = {}  # by pid: resident bytes that another process has too
        self._private_share = 0.0  # the private fraction, which is assumed in the same way
        self._read_at = 0.0
        self._cost = 0.0
        self._resident = 0

    def total(self, now: float, root: tuple[int, int], others: dict[int, int], urgent: bool = False) -> int:
        """Return the bytes in use.

        `root` and `others` are pids with their resident bytes. Growth between two readings counts in full.
        """
        root_pid, root_resident = root
        resident = sum(others.values())
        urgent |= abs(resident - self._resident) > _CHANGED * self._resident
        pause = self._cost * (_URGENT_PAUSE if urgent else _PAUSE)
        if resident and now - self._read_at >= pause:
            began = time.thread_time()
            self._read(root_pid, others)
            self._read_at = now
            self._cost = time.thread_time() - began
            self._resident = resident
        self._shared = {
            pid: self._shared.get(pid, int(self._overlap * rss)) for pid, rss in others.items() if rss
        }
        return root_resident + max(0, resident - sum(self._shared.values()))

    def private(self, pid: int, resident: int) -> int:
        """Return how many of a child's resident bytes no other process has, or 0 before the first reading.

        This reads nothing. Growth since the last reading counts in full.
        """
        if pid in self._not_private:
            return max(0, resident - self._not_private[pid])
        return int(self._private_share * resident)

    def _read(self, root: int, others: dict[int, int]) -> None:
        """Measure how much each process shares.

        Linux divides each page among its users. Elsewhere, only a process's private pages are known.
        """
        found = {}
        not_private = {}
        for pid in (root, *others):
            with contextlib.suppress(psutil.Error, OSError):
                memory = psutil.Process(pid).memory_full_info()
                own = getattr(memory, "pss", memory.rss if pid == root else memory.uss)
                found[pid] = memory.rss, memory.rss - own
                if pid != root:
                    not_private[pid] = memory.rss - memory.uss
        # The root counts in full, so what it shares is taken off the others, in proportion to their sizes.
        _, lent = found.pop(root, (0, 0))
        if resident := sum(rss for rss, _ in found.values()):
            self._shared = {pid: shared + lent * rss // resident for pid, (rss, shared) in found.items()}
            self._overlap = min(1.0, sum(self._shared.values()) / resident)
            self._not_private = not_private
            self._private_share = max(0.0, 1 - sum(not_private.values()) / resident)
