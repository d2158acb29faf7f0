"""What has gone wrong with the training itself: its loss, its checkpoints, and what it keeps."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from nbguard.model.code import Frame


@dataclass(frozen=True)
class Spoiler:
    """Samples that hold a NaN or an infinity, in a part where earlier batches had none."""

    samples: tuple[int, ...]
    part: str
    value: str
    file: str = ""


@dataclass(frozen=True)
class BadLoss:
    """The first that was not finite."""

    value: str
    step: int  # calls of backward() in this cell, from 1
    before: tuple[float, ...] = ()  # the last few
    typical: float = 0  # of the first few
    site: Frame | None = None
    loader: int | None = None
    epoch: int = 0
    batch: tuple[int, ...] = ()
    spoiler: Spoiler | None = None
    searched: bool = False  # so with no `spoiler`, the samples are finite
    spoilt_before: bool | None = None  # the weights, when that loss was computed
    spoilt: bool | None = None  # and since
    count: int = 1
    mixed_precision: bool = False


@dataclass(frozen=True)
class Disk:
    path: str  # of the file that failed, or of the latest checkpoint
    free: int
    total: int
    written: tuple[tuple[str, int], ...] = ()  # the largest files of this cell's
    written_in_all: int = 0
    replaced: int = 0  # the size of the earlier file of that name, which the failed write has destroyed
    next_needs: int = 0  # for a series of checkpoints


@dataclass(frozen=True)
class Grower:
    """A variable that takes more memory with each batch."""

    path: str
    kind: Literal["list", "graph", "metric", "other"]
    size: int
    per_batch: int
    function: str = ""  # set for a local variable
    line: Frame | None = None
