"""Samples that cannot be loaded, or that differ from the rest."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class BadSample:
    """The dataset or the collate function has raised."""

    stage: Literal["load", "collate"]
    batch: tuple[int, ...] = ()
    samples: tuple[int, ...] = ()  # none, where no one is to blame
    file: str = ""  # these three are of the first
    inner: str = ""  # its place below any Subset or ConcatDataset, in words
    differs: str = ""
    tried: int = 0  # other samples
    alike: int = 0  # of those, how many fail in the same way
    repeats: bool | None = None  # it failed again
    varies: str = ""  # the part in which the samples differ, with none of them the odd one
    loader: int | None = None


@dataclass(frozen=True)
class ScanGroup:
    kind: Literal["raises", "crashes", "hangs", "not-finite", "differs"]
    cause: str
    count: int
    samples: tuple[tuple[int, str], ...]  # the first so many, each with its file


@dataclass(frozen=True)
class ScanResult:
    total: int
    done: int
    seconds: float
    groups: tuple[ScanGroup, ...] = ()
    varying: tuple[str, ...] = ()  # parts that have no usual shape
    trouble: str = ""  # why it ended early
