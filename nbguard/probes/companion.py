"""The companion process: it drains the kernel's descriptor 2, so that no writer waits for a GIL.

    kernel and workers ──pipe──► companion ──► the record's ring ──► watchdog ──► the cell
                                     ├──► the terminal, during a guard
                                     └──► where descriptor 2 used to go, between guards

The last route serves workers that outlive their guard. The kernel's commands travel in the same
pipe as the text, so each takes effect at an exact place in it.
"""

from __future__ import annotations

import contextlib
import os
import queue
import re
import sys
import threading
import time
from collections.abc import Callable

from nbguard.record.ring import RingFile

BEGIN, END, QUIT = b"\0nbguard:B\0", b"\0nbguard:E\0", b"\0nbguard:Q\0"
_COMMANDS = re.compile(b"(" + b"|".join(map(re.escape, (BEGIN, END, QUIT))) + b")")

# Words of the ring file.
BEGUN, ENDED = 0, 1  # how many of each command have arrived
BEGIN_AT, END_AT = 2, 3  # the ring's cursor at the latest of each

_MOST_QUEUED = 16 * 1024 * 1024  # bytes; past this, a blocked terminal loses text
_LAST_WORDS_S = 0.5

Sink = Callable[[bytes], None]


def sink(descriptor: int) -> Sink:
    file = open(descriptor, "wb", closefd=False)  # noqa: SIM115  (on Windows this speaks a console's UTF-16)

    def write(data: bytes) -> None:
        with contextlib.suppress(OSError, ValueError):
            file.write(data)
            file.flush()

    return write


class Pump:
    def __init__(self, source: int, ring: RingFile, terminal: Sink, former: Sink) -> None:
        self._source, self._ring, self._terminal, self._former = source, ring, terminal, former
        self._queue: queue.SimpleQueue[tuple[Sink, bytes] | None] = queue.SimpleQueue()
        self._taken = self._forwarded = 0
        self._forwarder = threading.Thread(target=self._forward, name="nbguard-forward", daemon=True)

    def run(self) -> None:
        """Until QUIT, or until the last writer has gone."""
        self._forwarder.start()
        held, leaving = b"", False
        while not leaving and (data := os.read(self._source, 65536)):
            data, held = _split_unfinished(held + data)
            for piece in _COMMANDS.split(data):
                leaving |= piece == QUIT
                self._take(piece)
        self._take(held)
        self._queue.put(None)
        self._forwarder.join(2)

    def _take(self, piece: bytes) -> None:
        words = self._ring.words
        if piece in (BEGIN, END):
            at, count = (BEGIN_AT, BEGUN) if piece == BEGIN else (END_AT, ENDED)
            words[at] = self._ring.written
            words[count] += 1
        elif piece and piece != QUIT:
            self._ring.write(piece)
            if self._taken - self._forwarded < _MOST_QUEUED:
                self._taken += len(piece)
                self._queue.put((self._terminal if words[BEGUN] > words[ENDED] else self._former, piece))

    def _forward(self) -> None:
        while item := self._queue.get():
            write, data = item
            write(data)
            self._forwarded += len(data)


def _split_unfinished(data: bytes) -> tuple[bytes, bytes]:
    """Hold back an ending that may be the first part of a command."""
    if not data.endswith((BEGIN, END, QUIT)):
        at = data.rfind(b"\0", -len(BEGIN))
        if at >= 0 and any(command.startswith(data[at:]) for command in (BEGIN, END, QUIT)):
            return data[:at], data[at:]
    return data, b""


def _leave_with(kernel: int) -> None:
    """Processes that outlive the kernel may hold the pipe open, so its end is no signal to wait for."""
    if sys.platform == "win32":
        import _winapi

        with contextlib.suppress(OSError):
            _winapi.WaitForSingleObject(_winapi.OpenProcess(_winapi.SYNCHRONIZE, False, kernel), -1)
    else:
        while os.getppid() == kernel:
            time.sleep(1)
    time.sleep(_LAST_WORDS_S)
    os._exit(0)


def main(ring_path: str, kernel: str) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.setmode(0, os.O_BINARY)
    threading.Thread(target=_leave_with, args=(int(kernel),), daemon=True).start()
    Pump(0, RingFile(ring_path), terminal=sink(2), former=sink(1)).run()
    os._exit(0)
