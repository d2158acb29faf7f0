"""In the disposable child: find the batch and the part that the failing call was given, and so the sample."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from nbguard.culprit import samples
from nbguard.culprit.alignment import WHOLE, Aligner, Match
from nbguard.culprit.argument import Argument
from nbguard.culprit.blame import RANDOM, Blame, is_named_for
from nbguard.culprit.bounds import as_text
from nbguard.culprit.bounds_check import Checked, bad_values
from nbguard.loader.recent import Source

_UNSURE = "this part of the batch is only similar to what the failing call was given"
_MOST_PLACES = 100_000


def match(source: Source, batches: list[list[Any]], argument: Argument) -> Iterator[Checked | Blame]:
    """It is the newest batch that failed, unless a wrapper reads ahead. The surest blame comes last."""
    surest = None
    for number, indices in enumerate(batches):
        parts = samples.fetch(source, indices)
        aligner = Aligner(argument, parts)
        found = [(path, each) for path in parts if (each := aligner.match(path))]
        found.sort(
            key=lambda pair: (pair[1].closeness, not pair[1].sure, not is_named_for(pair[0], argument.bound))
        )
        if not number:
            yield Checked(
                0, 0, (), samples.repeats(source, indices[0], samples.fetch(source, indices[:1]), set())
            )
        yield from (Checked(number, row) for row in range(not number, len(indices)))
        for path, each in found[:1]:
            if surest is None or each.sure:
                yield (surest := _blame(source, number, indices, argument, path, parts[path], each))
            if each.sure:
                return


def _blame(
    source: Source, number: int, indices: list[Any], argument: Argument, path: str, part: Any, found: Match
) -> Blame:
    import torch

    bound = argument.bound
    places = torch.tensor(found.places[:_MOST_PLACES])
    failed = set(map(as_text, part.flatten()[places].unique().tolist()))
    alone = [samples.fetch(source, [index]) for index in indices]
    held = [bad_values(bound, each[path].squeeze()) if path in each else {} for each in alone]
    holders = [row for row, values in enumerate(held) if failed & values.keys()]
    spots = torch.arange(part.numel()).view(part.shape).eq(places[0]).nonzero()[0].tolist()
    value = as_text(part.flatten()[places[0]].item())
    position = tuple(spots)
    axis, rows = _rows(part, [each.get(path) for each in alone], places)
    first = (rows or holders or [0])[0]
    repeatable = samples.repeats(source, indices[first], alone[first], {path})
    unseen = any(path not in each for each in alone) or not repeatable
    if rows and (unseen or set(rows) <= set(holders)):
        position = tuple(at for dim, at in enumerate(spots) if dim != axis and part.shape[dim] > 1)
    elif holders:  # collate_fn has sorted or joined them
        rows = holders
        value = next(each for each in held[holders[0]] if each in failed)
        position = held[rows[0]][value]
    else:
        rows = []
    doubt = "" if found.sure else _UNSURE
    if not repeatable:
        doubt = RANDOM
    whole = found.closeness == WHOLE or argument.tensor.numel() * 2 > part.numel()
    return Blame(bound, number, tuple(rows), path, value, position, doubt, repeatable, whole)


def _rows(part: Any, alone: list[Any], places: Any) -> tuple[int, list[int]]:
    """The axis along which the samples are stacked, if there is one, and the rows of those places."""
    if len(alone) == 1:
        return -1, [0]
    for axis, length in enumerate(part.shape):
        if length == len(alone) and all(
            each is None or each.shape[axis : axis + 1] == (1,) for each in alone
        ):
            rows = places // part.shape[axis + 1 :].numel() % length
            return axis, list(dict.fromkeys(rows.tolist()))
    return -1, []
