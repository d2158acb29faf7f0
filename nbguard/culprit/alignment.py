"""Whether a part of a batch can be the failing call's argument, and which of its values then failed.

A loop flattens, shifts, slices and masks a part before it passes it on. Each such *view* is a tensor
that gives, for each of the argument's values, its place in the part, or -1 if it has none.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nbguard.culprit.argument import Argument
from nbguard.culprit.bounds import outside

WHOLE, PIECE, LOOSE = range(3)  # how closely they agree, the best first
_MOST_WINDOWS = 600
_TELLING = 12
_TELLING_DISTINCT = 3  # values; fewer can agree by chance


@dataclass(frozen=True)
class Match:
    closeness: int
    places: list[int]  # of the bad values, in the flattened part
    sure: bool


class Aligner:
    def __init__(self, argument: Argument, parts: dict[str, Any]) -> None:
        self._bound = argument.bound
        self._parts = parts
        self._tensor = argument.tensor
        self._given = self._comparable(argument.tensor)
        self._bad = outside(argument.bound, self._given)
        self._counts = self._given == self._given  # all but what the loss ignores
        for value in self._bound.ignored:
            self._counts &= self._given != value

    def _comparable(self, tensor: Any) -> Any:
        """As the call would have had it. `.long()` makes the lowest integer of a NaN."""
        values = tensor.flatten().double()
        if self._tensor.is_floating_point():
            return values.float().nan_to_num(-(2.0**63))
        return values.trunc().nan_to_num(-(2.0**63))

    def match(self, path: str) -> Match | None:
        part = self._parts[path]
        best = None
        values = self._comparable(part)
        faulty = outside(self._bound, values)
        if not faulty.any():
            return None
        for closeness, view in self._views(part, values):
            if found := self._compare(closeness, view, values, faulty):
                best = best if best and best.closeness <= found.closeness else found
                if found.closeness < LOOSE:
                    break
        best = best or self._row_by_row(part, values, faulty)
        whole = [each for each in self._parts.values() if each.numel() == len(self._given)]
        if best and best.closeness == PIECE and not best.sure and any(each is not part for each in whole):
            return None
        # What the loop makes of one part can equal a piece of another by chance.
        if best and not (best.closeness == WHOLE and best.sure) and self._made_from_another(path):
            return Match(WHOLE, best.places, False) if best.closeness == WHOLE else None
        return best and Match(best.closeness, best.places, best.sure or best.closeness == WHOLE)

    def _views(self, part: Any, values: Any) -> Iterator[tuple[int, Any]]:
        import torch

        size = len(self._given)
        places = torch.arange(part.numel()).view(part.shape or (1,))
        grids = [places, places.transpose(0, 1)] if places.dim() > 1 else [places]
        if size == part.numel():
            yield from ((WHOLE, grid.flatten()) for grid in grids)
            for step, axis in itertools.product((-1, 1), range(places.dim())):  # shifted, and padded again
                shifted = places.roll(step, axis)
                shifted.select(axis, min(step, 0)).fill_(-1)
                yield PIECE, shifted.flatten()
            if places.dim() == 1:  # shuffled, as by mixup or by sorting
                yield PIECE, values.argsort()[self._given.argsort().argsort()]
        for grid in grids:
            yield from ((PIECE, window.flatten()) for window in _windows(grid, size))
        for window in _windows(torch.arange(size).view(self._tensor.shape), part.numel()):  # joined to more
            yield PIECE, torch.full((size,), -1).index_put((window.flatten(),), places.flatten())
        masks = [other != 0 for other in self._parts.values() if other.shape == part.shape]
        masks += [part != value for value in {0, *self._bound.ignored, values.mode().values.item()}]
        for mask in masks if part.dim() else ():
            for kept in (slice(None), slice(1, None), slice(None, -1)):
                if len(view := places[..., kept][mask[..., kept]]) == size:
                    yield PIECE, view

    def _compare(self, closeness: int, view: Any, values: Any, faulty: Any) -> Match | None:
        taken = values[view]
        counts = self._counts & (view >= 0)
        same = taken == self._given
        bad = self._bad & counts
        if not bad.any():
            return None
        if same[counts].all():
            distinct = len(self._given[counts].unique())
            telling = distinct >= _TELLING_DISTINCT or (distinct > 1 and counts.sum() >= _TELLING)
            return Match(closeness, view[bad].tolist(), bool(telling))
        if len(view) != len(values) or not (rest := same[counts & ~bad]).numel():
            return None
        redrawn = closeness == WHOLE and rest.all() and faulty[view[bad]].all()  # by a random transform
        altered = same[bad].all() and rest.float().mean() >= 0.6 and self._has_no_other(values[faulty])
        return Match(LOOSE, view[bad].tolist(), False) if redrawn or altered else None

    def _has_no_other(self, faults: Any) -> bool:
        return set(faults.unique().tolist()) <= set(self._given[self._bad].unique().tolist())

    def _row_by_row(self, part: Any, values: Any, faulty: Any) -> Match | None:
        """A mask that was cropped or resized: the same samples hold the same bad values."""
        if part.dim() < 2 or self._tensor.dim() < 2 or len(part) != len(self._tensor):
            return None
        rows, given = (each.view(len(part), -1).any(1) for each in (faulty, self._bad))
        alike = rows.equal(given) and self._has_no_other(values[faulty])
        return Match(LOOSE, faulty.nonzero().flatten().tolist(), False) if alike else None

    def _made_from_another(self, path: str) -> bool:
        """The argument is another part plus a number, or that part looked up in a table."""
        given = self._given[self._counts]
        for other, part in self._parts.items():
            if other == path or part.numel() != len(self._given) or part.is_floating_point():
                continue
            values = self._comparable(part)[self._counts]
            steps = (given - values).unique().tolist()
            kinds = len(values.unique())
            shifted = len(steps) == 1 and steps[0] and (len(values) > 1 or abs(steps[0]) == 1)
            pairs = len(set(zip(values.tolist(), given.tolist(), strict=True)))
            if shifted or (any(steps) and 1 < kinds == pairs < len(values)):
                return True
        return False


def _windows(grid: Any, size: int) -> Iterator[Any]:
    """Its slices along one axis that have `size` elements: a shift, a column, or some of the samples."""
    for axis, length in enumerate(grid.shape):
        width, rest = divmod(size * length, grid.numel())
        if not rest and 0 < width < length:
            starts = [0, length - width, *range(1, length - width)]
            yield from (grid.narrow(axis, start, width) for start in starts[:_MOST_WINDOWS])
