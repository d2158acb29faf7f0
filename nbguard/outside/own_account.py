"""What a kernel that has loaded nbguard says of its own cell, through its flight record.

It has watched the cell from within and for longer, so its account is better than a look from outside.
"""

from __future__ import annotations

import contextlib
import time
from dataclasses import replace
from pathlib import Path

from nbguard.model.codec import FormatError
from nbguard.model.evidence import Evidence
from nbguard.record import reading
from nbguard.record.place import default_root

_FRESH_S = 2.0


def with_own_account(seen: Evidence, pid: int) -> Evidence:
    """Return what was seen from outside, with the kernel's own account of its waits if it gives one."""
    own = _own_evidence(pid)
    if own is None or own.waits.where is None:
        return seen
    kernel = seen.kernel
    if own.kernel.threads and not seen.loaders:
        kernel = own.kernel
    if not kernel.threads:
        kernel = own.waits.where.subject
    return replace(seen, kernel=kernel, cell=own.cell, waits=own.waits)


def is_in_a_cell(pid: int) -> bool:
    """Return whether the kernel's record shows a running cell. It may run one that is not recorded."""
    for folder in _folders_of(pid):
        with contextlib.suppress(FormatError), reading.explained(folder):
            record = reading.Record(folder)
            if record.in_a_cell and record.owner_lives:
                return True
    return False


def _folders_of(pid: int) -> list[Path]:
    return [folder for folder in reading.folders(default_root()) if folder.name.startswith(f"{pid}-")]


def _own_evidence(pid: int) -> Evidence | None:
    for folder in _folders_of(pid):
        with contextlib.suppress(FormatError), reading.explained(folder):
            record = reading.Record(folder)
            if record.in_a_cell and time.time() - record.heartbeat < _FRESH_S:
                return record.evidence
    return None
