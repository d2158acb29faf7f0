"""The sender: the process that watches a kernel from outside, and sends its alerts.

It reads the notes that `alerts/link.py` lists from its standard input. It ends soon after the kernel does.
"""

from __future__ import annotations

import contextlib
import json
import queue
import signal
import sys
import threading
from typing import Any

_HELLO_S = 60.0  # a kernel that dies while it starts its sender never says hello


def _read(notes: queue.SimpleQueue[dict[str, Any]]) -> None:
    """Read the pipe without a pause, so that it never fills."""
    # Not sys.stdin, whose lock Python would want at its exit.
    with open(sys.stdin.fileno(), "rb", closefd=False) as pipe:
        for line in pipe:
            with contextlib.suppress(ValueError):  # an empty line, or a note that was cut short
                notes.put(json.loads(line))


def main() -> None:
    # A front end or a scheduler may send these to the kernel's whole family. It ends when the kernel has.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)  # noqa: TID251  (this process is our own)
    notes: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    threading.Thread(target=_read, args=(notes,), daemon=True).start()
    from nbguard.outside.alert_loop import Sender  # only now, since this takes a second

    Sender(notes.get(timeout=_HELLO_S)).run(notes)
