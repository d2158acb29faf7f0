"""Memory in use against the limit that applies: a cgroup's, or else the machine's."""

from __future__ import annotations

import contextlib
import functools

import psutil

from nbguard.probes.cgroups import Cgroups


class MemoryProbe(Cgroups):
    def read(self) -> tuple[int, int, str]:
        """Bytes used, the limit and whose it is, for whichever limit has the least room."""
        machine = psutil.virtual_memory()
        swap = 0
        if machine.available < machine.total / 2:  # else it cannot matter yet, and is slow to read
            with contextlib.suppress(OSError, RuntimeError):
                swap = psutil.swap_memory().free
        readings = [(machine.total - machine.available, machine.total + swap, "this machine")]
        readings += [
            (used, limit, "this container or job (its cgroup)")
            for used, limit in self.limits(below=machine.total)
        ]
        return min(readings, key=lambda reading: reading[1] - reading[0])


memory_probe = functools.lru_cache(maxsize=1)(MemoryProbe)  # finding the cgroup is most of a guard's start
