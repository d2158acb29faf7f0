"""In the disposable child: hold each part of each sample against each bound."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from nbguard.culprit import samples
from nbguard.culprit.bounds import Bound, as_text, outside
from nbguard.loader.recent import Source

_MOST_VALUES = 16
_MOST_RECHECKS = 64


@dataclass(frozen=True)
class Fit:
    """One part of one sample, against one bound."""

    part: str
    bound: int
    count: int
    bad: int
    highest: float  # of the values inside the bound
    whole: bool  # its values are whole numbers
    values: dict[str, tuple[int, ...]] = field(
        default_factory=dict
    )  # the first few bad ones, to their places


@dataclass(frozen=True)
class Checked:
    batch: int  # counted from the newest
    row: int | None  # None for the batch as a whole, once collated
    fits: tuple[Fit, ...] = ()
    repeatable: bool | None = None


def bad_values(bound: Bound, tensor: Any) -> dict[str, tuple[int, ...]]:
    found: dict[str, tuple[int, ...]] = {}
    left = outside(bound, tensor)
    while len(found) < _MOST_VALUES and left.any():
        position = tuple(left.nonzero()[0].tolist())
        value = tensor[position]
        found[as_text(value.item())] = position
        left = left & (~tensor.isnan() if value.isnan() else tensor != value)
    return found


def _fits(parts: dict[str, Any], bounds: list[Bound], single: bool) -> Iterator[Fit]:
    for path, tensor in parts.items():
        whole = not tensor.is_floating_point() or bool((tensor.nan_to_num() % 1 == 0).all())
        tensor = tensor.squeeze() if single else tensor
        for number, bound in enumerate(bounds):
            if tensor.is_floating_point() if bound.nan_only else whole or bound.kind == "probability":
                bad = int(outside(bound, tensor).sum())
                inside = tensor[~outside(Bound(bound.kind, bound.size), tensor)]
                highest = float(inside.max()) if inside.numel() else 0.0
                values = bad_values(bound, tensor) if bad else {}
                yield Fit(path, number, tensor.numel(), bad, highest, whole, values)


def check(source: Source, batches: list[list[Any]], bounds: list[Bound]) -> Iterator[Checked]:
    rechecks = 0
    for number, indices in enumerate(batches):
        for row, index in enumerate(indices):
            parts = samples.fetch(source, [index])
            fits = tuple(_fits(parts, bounds, single=source.batched))
            # A part that is mostly outside a bound is not meant for that layer, and not worth a second look.
            faulty = [fit for fit in fits if fit.bad and bounds[fit.bound].suspect]
            odd = {fit.part for fit in faulty if fit.count == 1 or fit.bad < fit.count * 0.7}
            again = (bool(odd) and rechecks < _MOST_RECHECKS) or (number, row) == (0, 0)
            rechecks += again
            yield Checked(number, row, fits, samples.repeats(source, index, parts, odd) if again else None)
        if len(indices) > 1:
            yield Checked(number, None, tuple(_fits(samples.fetch(source, indices), bounds, single=False)))
