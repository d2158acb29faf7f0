"""What is true of this whole process. It imports little, since `%load_ext` needs it."""

from __future__ import annotations

import sys
import weakref
from typing import Any

# A process has one guard at a time, since they would share descriptor 2 and torch's classes.
guard: Any = None
recording: Any = None  # what keeps the record of a cell that has none
# The error that ended the CUDA context. Only a restart brings that back.
context_killed_by = ""
# For save cells, by each run's name: the variables that only its stopped function could reach.
stopped_runs: dict[str, dict[str, weakref.ref[Any]]] = {}
held_for_saving: list[Any] = []  # the latest run's, since the next error replaces its traceback


def stopped_run(name: str) -> dict[str, Any]:
    """The models and optimizers of a function that was stopped. A card's save cell calls this."""
    found = {key: reference() for key, reference in stopped_runs.get(name, {}).items()}
    if not found or any(value is None for value in found.values()):
        raise LookupError(
            "nbguard no longer holds that run's variables: since then, another run has trained or been "
            "stopped, memory has been freed, or the kernel has been restarted."
        )
    return found


def note_error(error: BaseException | None) -> None:
    global context_killed_by
    if (
        not context_killed_by
        and isinstance(error, RuntimeError)
        and error.args
        and isinstance(error.args[0], str)
    ):
        from nbguard.diagnoses.core.error_patterns import STICKY, says

        # A worker has a context of its own.
        if says(text := error.args[0], STICKY) and "DataLoader worker process" not in text:
            context_killed_by = f"{type(error).__name__}: {text.strip()}".partition("\n")[0][:400]


def note_earlier_error() -> None:
    note_error(getattr(sys, "last_value", None))
