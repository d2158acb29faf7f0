"""What the search for a bad sample, and the look at a short last batch, came back with."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Kind = Literal["index", "label", "probability"]
# In place of a layer's name.
ONE_HOT = "one_hot"
INDEXED = "the tensor that it indexes"
LOSS_INPUT = "the loss's input"
LOSS_TARGET = "the loss's target"


@dataclass(frozen=True)
class Culprit:
    kind: Kind
    samples: tuple[int, ...] = ()  # none: not found. The rest describes the first
    certain: bool = False  # else it is a candidate
    doubt: str = ""  # why it is only a candidate, or why nothing was found
    value: str = ""
    part: str = ""  # of the batch, such as "batch[0]"
    position: tuple[int, ...] = ()
    inner_sample: int | None = None  # its index below any Subset
    layer: str = ""
    size: int | None = None  # the layer's rows or classes
    recipe: str = ""  # the call that makes such a layer, with a gap for that size
    highest: int | None = None  # of the values that were seen in that part, all over the dataset
    from_one: bool = False  # the values seem to be counted from 1
    by_collate: bool = False  # the samples are sound, and collate_fn adds the value
    repeatable: bool | None = None  # reading the sample again gave the same
    reader: str = ""  # the library that the dataset reads its file with
    examined: int = 0  # samples
    loader: int | None = None  # its key


@dataclass(frozen=True)
class LastBatch:
    """The error came while the loop had this batch, the first of its size."""

    loader: int
    full_batches: int
    batch_size: int
    samples: tuple[int, ...]
    devices: int = 1  # that DataParallel splits it over
