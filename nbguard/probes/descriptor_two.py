"""Where a kernel's descriptor 2 leads while its user has not sent it anywhere else."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass


def identity(descriptor: int) -> tuple[int, int, int] | None:
    """Windows numbers neither pipes nor consoles, so the kind of file counts too."""
    try:
        status = os.fstat(descriptor)
    except OSError:
        return None
    return status.st_mode, status.st_dev, status.st_ino


@dataclass(frozen=True)
class KernelStderr:
    terminal: int  # the descriptor that the user's terminal is on
    usual: tuple[int, int, int] | None  # the identity of descriptor 2

    @classmethod
    def of(cls, *streams: object) -> KernelStderr:
        """Where ipykernel captures descriptor 2, its stream keeps the terminal's under another number."""
        for stream in streams:
            if (terminal := getattr(stream, "_original_stdstream_copy", None)) is not None:
                # On Linux both ends of a pipe are one file, so even an earlier redirect shows.
                return cls(terminal, identity(getattr(stream, "_fid", 2) if sys.platform == "linux" else 2))
        return cls(2, identity(2))
