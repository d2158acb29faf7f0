"""`%nbguard save [PATH]`."""

from __future__ import annotations

import sys
import time
from pathlib import Path
from typing import Any

from IPython.core.error import UsageError

from nbguard.actions.save import note_stranded
from nbguard.checkpoint import files
from nbguard.checkpoint.state import State
from nbguard.run import current
from nbguard.run.scene import user_frames


def save(shell: Any, given: str) -> str:
    if (last := getattr(sys, "last_value", None)) and current.stranded.held in (None, []):
        note_stranded(shell.user_ns, user_frames(last), hold=False)  # that cell may have had no guard
    stranded = {
        name: value for name, each in current.stranded.by_name.items() if (value := each()) is not None
    }
    outdated = current.stranded.outdated if stranded else ()
    state = State(
        {name: value for name, value in shell.user_ns.items() if id(value) not in outdated}, [], None
    )
    state.objects |= stranded
    if not state.objects:
        raise UsageError("There is no model, optimizer, scheduler or scaler to save.")
    path = Path(given or ".").expanduser().absolute()
    if path.is_dir():
        path /= time.strftime(f"checkpoint-%Y%m%d-%H%M%S{files.SUFFIX}")
    try:
        if path.suffix in (".pt", ".pth"):
            sys.modules["torch"].save({name: each.state_dict() for name, each in state.objects.items()}, path)
        else:
            files.write(path, state.capture())
    except (OSError, RuntimeError) as error:
        raise UsageError(f"{path} could not be written: {error}. Nothing in memory is lost.") from None
    return f"Saved {', '.join(state.objects)} to {path}"
