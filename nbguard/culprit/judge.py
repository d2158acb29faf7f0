"""Work out which part of a batch feeds which layer, and so which sample broke it.

This is for a GPU, where the failing call's argument cannot be read. But a part that feeds a layer fits
that layer's bound closely, and fitted it in every batch that passed.
"""

from __future__ import annotations

import collections
from dataclasses import dataclass, field

from nbguard.culprit.blame import RANDOM, Blame, is_named_for
from nbguard.culprit.bounds import Bound
from nbguard.culprit.bounds_check import Checked, Fit

_AS_CLOSE = 0.05  # two bounds that a part fills within this share of each other suit it equally
_RARE = 0.05  # of the samples
_SPRAWL = 12  # different bad values; labels that are wrong are wrong in few ways
_UNSURE = "this part of the batch may be meant for another layer"


@dataclass
class Pairing:
    """One part against one bound, over all that was examined."""

    part: str
    bound: Bound
    fits: list[tuple[Checked, Fit]] = field(default_factory=list)
    routine: set[str] = field(default_factory=set)  # bad values that the loop must be dealing with

    @property
    def offences(self) -> list[tuple[Checked, Fit]]:
        return [(checked, fit) for checked, fit in self.fits if fit.values.keys() - self.routine]

    @property
    def clean(self) -> bool:
        return not any(fit.bad for _, fit in self.fits)

    @property
    def share_bad(self) -> float:
        return sum(fit.bad for _, fit in self.offences) / sum(fit.count for _, fit in self.fits)

    @property
    def rare(self) -> bool:
        return len(self.fits) > 1 and len(self.offences) <= max(1, _RARE * len(self.fits))

    @property
    def filled(self) -> float:
        return (max(fit.highest for _, fit in self.fits) + 1) / self.bound.size if self.bound.size else 1.0

    @property
    def sprawls(self) -> bool:
        values = {value for _, fit in self.offences for value in fit.values}
        return self.bound.kind == "label" and len(values) > _SPRAWL

    @property
    def scalar(self) -> bool:
        return all(fit.count == 1 for _, fit in self.fits)

    def find_routine(self, many_passed: bool) -> None:
        """Padding that the loop masks, say. It is in most samples, or would have failed long before."""
        batches = len({checked.batch for checked, _ in self.fits})
        samples: dict[str, list[int]] = collections.defaultdict(list)
        for checked, fit in self.fits:
            for value in fit.values:
                samples[value].append(checked.batch)
        usual = {value for value, seen in samples.items() if len(seen) > max(2, len(self.fits) / 2)}
        self.routine = usual if len(usual) == 1 < len(samples) else set()
        if many_passed and batches >= 4:
            self.routine |= {value for value, seen in samples.items() if len(set(seen)) > batches / 2}
            if len({checked.batch for checked, _ in self.offences}) > batches / 2:
                self.routine = set(samples)

    @property
    def plausible(self) -> bool:
        limit = 1.0 if self.bound.nan_only or all(fit.whole for _, fit in self.fits) else 0.2
        return self.bound.suspect and bool(self.offences) and self.share_bad <= limit


def _pairings(results: list[Checked], bounds: list[Bound], many_passed: bool) -> list[Pairing]:
    found: dict[tuple[str, int], Pairing] = {}
    for checked in results:
        for fit in checked.fits:
            found.setdefault((fit.part, fit.bound), Pairing(fit.part, bounds[fit.bound])).fits.append(
                (checked, fit)
            )
    for pairing in found.values():
        pairing.find_routine(many_passed)
    return list(found.values())


def _weigh(suspect: Pairing, pairings: list[Pairing]) -> bool | None:
    """Whether it is the only reading of the evidence. None if another is better."""
    bound = suspect.bound
    if bound.nan_only:
        return suspect.rare or len(suspect.fits) == 1
    homes = [each for each in pairings if each.part == suspect.part and each.clean and each.bound.size]
    others = [each for each in pairings if each.bound is bound and each.part != suspect.part]
    rivals = [each for each in others if each.clean and each.filled >= 0.5]
    named = is_named_for(suspect.part, bound)
    if not named and any(is_named_for(each.part, bound) for each in others):
        return None
    if not named and others and suspect.share_bad > 0.8:
        return None
    fills = max((each.filled for each in homes), default=0) if bound.size else 0
    # Tokens break a small head's range in many ways, and reach far into their embedding's.
    tokens = bound.kind == "label" and not suspect.scalar and not suspect.rare and fills >= 0.3
    if not named and homes and (suspect.sprawls or tokens):
        return None
    if not named and (fills >= suspect.filled - _AS_CLOSE > 0 or rivals):
        # A mask fits two classes, but has not the shape of one label a sample.
        only_masks = (
            suspect.scalar
            and rivals
            and not any(each.scalar or each.filled * bound.size > 2 for each in rivals)
        )
        return False if suspect.rare or only_masks else None
    return suspect.rare or (not others and not suspect.sprawls) or (named and suspect.scalar)


def blame(results: list[Checked], bounds: list[Bound], many_passed: bool) -> Blame | None:
    pairings = _pairings(results, bounds, many_passed)
    best: dict[str, Pairing] = {}
    # A part that breaks several bounds is meant for the one that it breaks least.
    for each in sorted((p for p in pairings if p.plausible), key=lambda p: (p.share_bad, -p.filled)):
        best.setdefault(each.part, each)
    weighed = [(clear, each) for each in best.values() if (clear := _weigh(each, pairings)) is not None]
    weighed.sort(key=lambda pair: (not pair[1].rare, not pair[0], pair[1].sprawls, len(pair[1].offences)))
    if not weighed:
        return None
    (clear, first), *rest = weighed
    offences = _earliest(first)
    rows = tuple(checked.row for checked, _ in offences if checked.row is not None)
    places = [(checked.batch, checked.row) for checked, _ in offences]
    for _, other in rest:
        agrees = [(checked.batch, checked.row) for checked, _ in _earliest(other)] == places
        clear &= agrees or (first.rare and not other.rare)
    checked, fit = offences[0]
    value = next(value for value in fit.values if value not in first.routine)
    doubt = "" if clear else _UNSURE
    if checked.repeatable is False:
        doubt = RANDOM
    return Blame(
        first.bound, checked.batch, rows, first.part, value, fit.values[value], doubt, checked.repeatable
    )


def _earliest(pairing: Pairing) -> list[tuple[Checked, Fit]]:
    """The offences of the oldest batch that has any, which is the one that failed."""
    oldest = max(checked.batch for checked, _ in pairing.offences)
    return [offence for offence in pairing.offences if offence[0].batch == oldest]
