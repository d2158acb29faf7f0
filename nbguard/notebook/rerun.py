"""Run a cell again from a button, with its output going to the cell that it came from."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from nbguard.model import codec
from nbguard.model.report import Headline
from nbguard.notebook import compat, identity
from nbguard.run import current


def cuda_is_dead() -> bool:
    """Return whether an error has ended the CUDA context by now. The Lab extension asks this too."""
    current.note_earlier_error()
    return bool(current.context_killed_by)


class Rerun:
    """Runs one cell again, in the thread that ran it first.

    Create it in that thread. Widget callbacks may come in a subshell's thread, where an interrupt would not
    reach the training and torch could not watch its workers.
    """

    def __init__(self, shell: Any, source: str, finding: Headline) -> None:
        self._kernel = shell.kernel
        self._source = source
        request = shell.parent_header
        marks = {identity.RERUN: True, identity.RERUN_OF: codec.encode(finding)}
        self._parent = request | {"metadata": request.get("metadata", {}) | marks}
        self._loop = compat.event_loop(self._kernel)

    def start(self, done: Callable[[bool], None]) -> None:
        clicker = compat.shell_ident(self._kernel)
        self._future = asyncio.run_coroutine_threadsafe(self._run(clicker, done), self._loop)

    async def _run(self, clicker: Any, done: Callable[[bool], None]) -> None:
        kernel = self._kernel
        succeeded = False
        kernel.set_parent(clicker, self._parent)
        self._status("busy")
        kernel.pre_handler_hook()  # an idle kernel ignores interrupts
        try:
            reply = await kernel.do_execute(self._source, silent=False, store_history=False, allow_stdin=True)
            succeeded = reply["status"] == "ok"
        finally:
            kernel.post_handler_hook()
            done(succeeded)
            self._status("idle")

    def _status(self, state: str) -> None:
        self._kernel.session.send(
            self._kernel.iopub_socket,
            "status",
            {"execution_state": state},
            parent=self._parent,
            ident=b"status",
        )
