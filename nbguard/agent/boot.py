"""Run by path as the first act of a spawned worker, with `arguments` among its globals.

multiprocessing has not yet restored the kernel's `sys.path`, so nbguard may not be importable, and
an exception here would kill a healthy worker. See `nbguard.loader.launch`.
"""

import contextlib
import os
from typing import Any


def _boot(slot_path: str, relay_stderr: bool, stderr: Any, helper: tuple[str, bool] | None) -> None:
    with contextlib.suppress(Exception):
        if stderr is not None:  # a forkserver's child has the server's descriptor 2, not the kernel's
            descriptor = stderr.detach()
            os.dup2(descriptor, 2)
            os.close(descriptor)
        from nbguard.agent.worker import attach_early

        attach_early(slot_path, relay_stderr)
        if helper:
            from nbguard.agent.tasks import await_process

            await_process(slot_path, *helper)


if "arguments" in globals():
    _boot(*globals()["arguments"])
