"""Find out whether a kernel is idle, by asking it for its version.

A kernel answers on its shell channel only between cells, so an answer proves that no cell is running.
Nothing else does: Jupyter's own state can say "idle" during a cell, and a cell that waits at an `await` has
the same stack as an idle kernel. A front end sends the same request each time that a page is loaded.
"""

from __future__ import annotations

import contextlib
import itertools
import queue
import sys
from pathlib import Path

import psutil

_ANSWER_S = 3.0


def is_ready(pid: int) -> bool:
    """Return whether the process is a Jupyter kernel that is ready for its next cell."""
    with contextlib.suppress(psutil.Error, OSError, ValueError, OverflowError):
        if file := _connection_file(psutil.Process(pid)):
            return _answers(file)
    return False


def _connection_file(process: psutil.Process) -> Path | None:
    """Return the file that a kernel's command line names, or None for any other process."""
    words = process.cmdline()
    if not any("ipykernel" in word or "kernel_launcher" in word for word in words):
        return None
    parent = process.parent()
    with contextlib.suppress(psutil.AccessDenied):
        if sys.platform != "win32" and parent and parent.cmdline() == words:
            return None  # a forked worker, which keeps its kernel's command line
    for before, word in itertools.pairwise(words):
        if before in ("-f", "--f"):
            return Path(process.cwd(), word)
        if word.startswith(("-f=", "--f=")):
            return Path(process.cwd(), word.partition("=")[2])
    return None


def _answers(connection_file: Path) -> bool:
    try:
        import zmq
        from jupyter_client.blocking.client import BlockingKernelClient
    except ImportError:
        return False
    context = zmq.Context()
    try:
        client = BlockingKernelClient(context=context)
        client.load_connection_file(str(connection_file))
        client.kernel_info()
        client.get_shell_msg(timeout=_ANSWER_S)
    except (queue.Empty, zmq.ZMQError, KeyError):
        return False
    finally:
        context.destroy(linger=0)
    return True
