"""Where a kernel's descriptor 2 leads while its user has not sent it anywhere else."""

from __future__ import annotations

import os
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
    def now(cls, terminal: int, usual: int) -> KernelStderr:
        return cls(terminal, identity(usual))
