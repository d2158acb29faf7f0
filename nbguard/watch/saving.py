"""The fix that saves the live model and optimizer after a cell has been ended."""

from __future__ import annotations

from collections.abc import Iterable

from nbguard.loader.variables import Variable, worth_saving
from nbguard.model.report import Fix

_MOST = 8
_FRAMES = "stopped_in = {f.f_code.co_name: f.f_locals for f, _ in traceback.walk_tb(sys.last_traceback)}"


def save_fix(candidates: Iterable[Variable]) -> Fix | None:
    found = {variable.name: variable for variable in reversed(worth_saving(candidates)[:_MOST])}
    if not found:
        return None
    local = any(variable.function for variable in found.values())
    lines = ["import sys, time, torch, traceback" if local else "import time, torch", ""]
    if local:
        lines += [
            "# These are a function's variables, so run this before any other cell raises an error.",
            _FRAMES,
        ]
    lines.append("torch.save({")
    for name, variable in sorted(found.items()):
        value = f'stopped_in["{variable.function}"]["{name}"]' if variable.function else name
        lines.append(f'    "{name}": {value}.state_dict(),')
    lines.append('}, time.strftime("checkpoint-%Y%m%d-%H%M%S.pt"))')
    code = "\n".join(lines)
    return Fix("Your variables are intact. To save the training so far", code, code, "save")
