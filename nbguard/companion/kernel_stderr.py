"""Where a kernel's descriptor 2 leads while its user has not sent it anywhere else."""

from __future__ import annotations

from dataclasses import dataclass

from nbguard.hooks.process import identity


@dataclass(frozen=True)
class KernelStderr:
    terminal: int  # the descriptor that the user's terminal is on
    usual: tuple[int, int, int] | None  # the identity of descriptor 2

    @classmethod
    def now(cls, terminal: int, usual: int) -> KernelStderr:
        return cls(terminal, identity(usual))
