"""What has gone wrong with the training itself: its loss, its checkpoints, and what it keeps."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Literal

from nbguard.model.code import Frame
from nbguard.model.samples import NonFiniteArray


@dataclass(frozen=True)
class NonFiniteSamples:
    """Samples that hold a NaN or an infinity, in a part where earlier batches had none."""

    samples: tuple[int, ...]
    part: str
    value: str
    file: str = ""


@dataclass(frozen=True)
class BadLoss:
    """The first loss that was NaN or infinite."""

    STORED_AS: ClassVar = {
        "non_finite": "spoiler",
        "bad_weights_before": "spoilt_before",
        "bad_weights": "spoilt",
    }

    value: str
    step: int  # calls of backward() in this cell, from 1
    before: tuple[float, ...] = ()  # the last few losses before it
    typical: float = 0  # the size of the first few losses
    site: Frame | None = None
    loader: int | None = None
    epoch: int = 0
    batch: tuple[int, ...] = ()
    non_finite: NonFiniteSamples | None = None
    searched: bool = False  # the batch was read again, so with no `non_finite` its samples are finite
    bad_weights_before: bool | None = None  # the weights held NaN or inf when that loss was computed
    bad_weights: bool | None = None  # the weights have held NaN or inf since then
    count: int = 1  # how many steps have had such a loss
    in_a_row: int = 0  # how many of the latest steps have had one
    mixed_precision: bool = False
    arrays: tuple[NonFiniteArray, ...] = ()  # found among the variables, where no loader's batch was searched


@dataclass(frozen=True)
class Disk:
    """The disk on which a write has failed, or on which checkpoints are piling up."""

    path: str  # of the file that failed, or of the latest checkpoint
    free: int
    total: int
    written: tuple[tuple[str, int], ...] = ()  # the path and size of the largest files that this cell wrote
    written_in_all: int = 0
    replaced: int = 0  # the size of the earlier file of that name, which the failed write has destroyed
    next_needs: int = 0  # the space that the next in a series of checkpoints will take


@dataclass(frozen=True)
class Grower:
    """A variable that takes more memory with each batch."""

    path: str
    kind: Literal["list", "graph", "metric", "other"]
    size: int
    per_batch: int
    function: str = ""  # set for a local variable
    line: Frame | None = None  # the line that adds to it
