"""Python processes that a guarded cell has started, and that train: ranks, or a plain script."""

from __future__ import annotations

from dataclasses import dataclass

from nbguard.model.code import Frames


@dataclass(frozen=True)
class Collective:
    """A rank is inside one call that needs the other ranks."""

    name: str
    seconds: float
    usual: float = 0  # the longest earlier one
    frames: Frames = ()


@dataclass(frozen=True)
class Place:
    """What a process knows of its own part. Only one that a guard has started has this."""

    program: str = ""
    rank: int | None = None  # None until it has a process group
    world: int = 0
    collective: Collective | None = None
