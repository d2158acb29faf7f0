"""Work out which part of a batch feeds which layer, and so which sample broke it.

Nothing traced the forward pass. But a part that feeds a layer fits that layer's bound closely, and
fitted it in every batch that passed.
"""

from __future__ import annotations

import collections
from dataclasses import dataclass, field

from nbguard.culprit.bounds import Bound
from nbguard.culprit.scan import Fit, Scanned

_AS_CLOSE = 0.05  # two bounds that a part fills within this share of each other suit it equally


@dataclass
class Pairing:
    """One part against one bound, over all that was examined."""

    bound: Bound
    fits: list[Fit] = field(default_factory=list)
    offences: list[tuple[Scanned, Fit]] = field(default_factory=list)

    @property
    def share_bad(self) -> float:
        return sum(fit.bad for fit in self.fits) / sum(fit.count for fit in self.fits)

    @property
    def filled(self) -> float:
        return (max(fit.highest for fit in self.fits) + 1) / self.bound.size if self.bound.size else 1.0

    @property
    def earliest(self) -> list[tuple[Scanned, Fit]]:
        """The offences of the oldest batch that has any, which is the one that failed."""
        oldest = max(scanned.batch for scanned, _ in self.offences)
        return [offence for offence in self.offences if offence[0].batch == oldest]


def _pairings(results: list[Scanned], bounds: list[Bound]) -> dict[str, list[Pairing]]:
    parts: dict[str, dict[int, Pairing]] = collections.defaultdict(dict)
    for scanned in results:
        for fit in scanned.fits:
            pairing = parts[fit.part].setdefault(fit.bound, Pairing(bounds[fit.bound]))
            pairing.fits.append(fit)
            if fit.bad:
                pairing.offences.append((scanned, fit))
    return {part: list(pairings.values()) for part, pairings in parts.items()}


def _plausible(pairing: Pairing, batches: int, many_passed: bool) -> bool:
    if values := pairing.bound.values:
        random = all(scanned.repeatable is False for scanned, _ in pairing.offences)
        return any(fit.value in values for _, fit in pairing.offences) or (random and pairing.share_bad < 0.3)
    if many_passed and batches >= 4 and len({scanned.batch for scanned, _ in pairing.offences}) > batches / 2:
        return False  # it would have failed long before
    discrete = pairing.bound.nan_only or all(fit.whole for fit in pairing.fits)
    return pairing.bound.nan_only or pairing.share_bad <= (0.7 if discrete else 0.2)


def suspects(results: list[Scanned], bounds: list[Bound], many_passed: bool) -> tuple[list[Pairing], bool]:
    """The pairings that could explain the error, the likeliest first, and whether the first is clear."""
    batches = len({scanned.batch for scanned in results})
    found: list[tuple[bool, Pairing]] = []
    for pairings in _pairings(results, bounds).values():
        broken = [each for each in pairings if each.offences and _plausible(each, batches, many_passed)]
        if not broken:
            continue
        # A part that breaks several bounds is meant for the one that it breaks least.
        best = min(broken, key=lambda each: (each.share_bad, -each.filled))
        rivals = [each for each in pairings if not each.offences and each.bound.size and best.bound.size]
        found.append((any(each.filled >= best.filled - _AS_CLOSE for each in rivals), best))
    found.sort(key=lambda pair: (pair[0], pair[1].share_bad, -pair[1].filled))
    likely = [pairing for excused, pairing in found if not excused]
    if len(likely) > 1 and likely[0].share_bad * 10 < likely[1].share_bad:
        likely = likely[:1]
    return [pairing for _, pairing in found], len(likely) == 1


def counted_from_one(results: list[Scanned], part: str, size: int) -> bool:
    """It runs from 1 to `size` in a survey of the dataset, with never a 0."""
    fits = [fit for scanned in results for fit in scanned.fits if fit.part == part]
    inside = [fit.lowest for fit in fits if fit.bad < fit.count]
    return len(inside) >= 16 and min(inside) == 1 and all(fit.value == str(size) for fit in fits if fit.bad)
