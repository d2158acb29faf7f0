"""What is true of this whole process. It imports little, since `%load_ext` needs it."""

from __future__ import annotations

import sys
import weakref
from dataclasses import dataclass, field
from typing import Any

# A process has one guard at a time, since they would share descriptor 2 and torch's classes.
guard: Any = None
recording: Any = None  # what keeps the record of a cell that has none
# The error that ended the CUDA context. Only a restart brings that back.
context_killed_by = ""


@dataclass
class LocalModels:
    """The models and optimizers that only a function which has failed could reach, for `%nbguard save`."""

    by_name: dict[str, weakref.ref[Any]] = field(default_factory=dict)
    outdated: frozenset[int] = frozenset()  # the ids of globals that still hold the run before's
    held: object = None  # keeps them alive, where nothing else does


local_models = LocalModels()


def note_error(error: BaseException | None) -> None:
    global context_killed_by
    if (
        not context_killed_by
        and isinstance(error, RuntimeError)
        and error.args
        and isinstance(error.args[0], str)
    ):
        from nbguard.patterns.errors import STICKY, says

        # A worker has a context of its own.
        if says(text := error.args[0], STICKY) and "DataLoader worker process" not in text:
            context_killed_by = f"{type(error).__name__}: {text.strip()}".partition("\n")[0][:400]


def note_earlier_error() -> None:
    note_error(getattr(sys, "last_value", None))
