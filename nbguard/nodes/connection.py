"""A connection of our own to the job's TCPStore. Any call may wait for ever, with the GIL released."""

from __future__ import annotations

import contextlib
import datetime
import re
import select
import socket
import sys
from collections.abc import Iterator
from typing import Any

from nbguard.nodes.job import Job

_CONNECT_S = 10.0
# torch logs a stack trace at each timeout, so a call just waits. This is near the most that poll() takes.
_NEVER = datetime.timedelta(days=20)
_KEYS_IN_A_CALL = 128
_MISSING = "?"


def reach(job: Job) -> str:
    """Return the store's numeric address, or raise OSError.

    torch retries a failed lookup or connection and logs each try, so Python tries first.
    """
    with socket.create_connection((job.store_host, job.store_port), _CONNECT_S) as trial:
        return str(trial.getpeername()[0])


class Connection:
    def __init__(self, address: str, port: int) -> None:
        """Connect. This may take seconds, since torch looks up the name of each end."""
        # With no world size, and no waiting for workers, it does not count as one of them.
        self.store: Any = sys.modules["torch.distributed"].TCPStore(
            address,
            port,
            is_master=False,
            timeout=datetime.timedelta(seconds=_CONNECT_S),
            wait_for_workers=False,
        )
        self.store.set_timeout(_NEVER)
        descriptor = re.search(r"SocketImpl\(fd=(\d+)", repr(self.store))
        self._descriptor = int(descriptor[1]) if descriptor else None

    def is_closed(self) -> bool:
        """Return whether the store has gone. A call would find that out too, but torch would log it."""
        if self._descriptor is None or sys.platform == "win32":
            return False
        poller = select.poll()
        poller.register(self._descriptor, select.POLLIN)
        return bool(poller.poll(0))  # between calls, a store sends nothing but the end

    def cut(self) -> None:
        """Make the call that another thread is waiting in fail at once."""
        if self._descriptor is None:
            return
        with contextlib.suppress(OSError), socket.socket(fileno=socket.dup(self._descriptor)) as copy:
            copy.shutdown(socket.SHUT_RDWR)

    def reserve(self, keys: list[str]) -> None:
        """Give a value to each of these keys that has none, so that `read` can take many in one call."""
        for some in _in_parts(keys):
            if not self._has_all(some):
                for key in some:
                    self.store.compare_set(key, "", _MISSING)

    def read(self, keys: list[str], most_bytes: int) -> list[bytes]:
        """Return each key's value. One that is missing or too large is empty."""
        values = []
        for some in _in_parts(keys):
            if self._has_all(some):
                found = self.store.multi_get(some)
            else:  # `get` would wait for a missing key, and this changes nothing
                found = [self.store.compare_set(key, _MISSING, _MISSING) for key in some]
            for value in found:
                is_usable = len(value) <= most_bytes and value != _MISSING.encode()
                values.append(value if is_usable else b"")
        return values

    def _has_all(self, keys: list[str]) -> bool:
        can_tell = hasattr(self.store, "check") and hasattr(self.store, "multi_get")
        return can_tell and bool(self.store.check(keys))


def _in_parts(keys: list[str]) -> Iterator[list[str]]:
    for start in range(0, len(keys), _KEYS_IN_A_CALL):
        yield keys[start : start + _KEYS_IN_A_CALL]
