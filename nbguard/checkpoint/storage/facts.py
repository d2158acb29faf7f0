"""What a copy says of itself."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Facts:
    step: int = 0
    place: str = ""
    work: float = 0
    at: float = 0
    threads: int = 0
    workers: int | None = None  # --workers
    is_on_a_gpu: bool = False
    has_random_workers: bool = False  # whose random numbers no copy holds
    caveats: tuple[str, ...] = ()
    result: str = ""  # JSON of what a trainer had returned
