"""Find the sample behind an error that complains of a value."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

from nbguard.agent.handles import handle_kind
from nbguard.agent.objects import functions_of, names_in, walk
from nbguard.culprit import bounds_check, child, judge, layers, matching, samples
from nbguard.culprit.argument import Argument, of_failing_call
from nbguard.culprit.blame import Blame
from nbguard.culprit.bounds import Bound, live_bounds, outside
from nbguard.culprit.bounds_check import Checked
from nbguard.loader.contents import subset_chain
from nbguard.loader.pool import as_samples, index_below
from nbguard.loader.recent import LATE_BY, Source
from nbguard.loader.track import Track
from nbguard.loader.variables import Variable
from nbguard.model.culprit import Culprit, Kind

_READERS = ("h5py", "lmdb", "sqlite3", "zarr", "zipfile", "tarfile")
_MOST_SAMPLES = 64
_SURVEY = 1024
_SURVEY_S = 1.5
_FEWEST_SURVEYED = 16


@dataclass(frozen=True)
class _Search:
    bounds: list[Bound]
    argument: Argument | None
    cancelled: Callable[[], bool]


def find(
    error: Exception,
    kinds: tuple[Kind, ...],
    said: str | None,
    tracks: list[Track],
    candidates: list[Variable],
    frames: list[FrameType],
    cancelled: Callable[[], bool],
) -> Culprit | None:
    """`said` is what a GPU's asserts printed. It is None on a CPU, where the failing call itself raised."""
    every = layers.named_layers(candidates)
    used = layers.in_use(every, candidates, frames)
    nothing = Culprit(
        kinds[0] if kinds else "index", doubt="no DataLoader had delivered a batch in this cell"
    )
    if said is not None:
        any_kind: tuple[Kind, ...] = ("index", "label", "probability")
        weighty = any(layer.setting("_parameters") for layer in used)
        bounds = live_bounds(kinds or any_kind, said, used if weighty else every, candidates, frames)
        search = _Search(bounds, None, cancelled)
    elif argument := of_failing_call(kinds[0] if kinds else None, error, every, used):
        search = _Search([argument.bound], argument, cancelled)
        nothing = _about(nothing, argument.bound, _first_value(argument))
    else:
        return replace(nothing, doubt="what the failing call was given cannot be read") if kinds else None
    # The error may come from the loader that was used last, or one zipped with it, or the one before.
    attempts = []
    for track in tracks:
        attempts.append(_search(track, search, nothing))
        if attempts[-1].certain or cancelled():
            break
    best = max(attempts, key=lambda each: (each.certain, bool(each.samples)), default=nothing)
    # Plain indexing is mostly an ordinary bug, and counts only if a sample holds the index.
    return best if best.samples or kinds or said is not None else None


def _first_value(argument: Argument) -> str:
    """A loss's input may be raw scores, which are finite."""
    return argument.value or replace(argument, bound=Bound("probability")).value


def _about(culprit: Culprit, bound: Bound, value: str) -> Culprit:
    size = bound.size or None
    return replace(culprit, kind=bound.kind, layer=bound.layer, size=size, recipe=bound.recipe, value=value)


def _search(track: Track, search: _Search, nothing: Culprit) -> Culprit:
    loader = track.loader()
    nothing = replace(nothing, loader=track.key)
    source = track.recent.source or (Source.of(loader, track.num_workers) if loader is not None else None)
    delivered = track.recent.delivered(track.batch)[::-1]  # the newest first
    if track.iterable:
        return replace(nothing, doubt="an iterable dataset's samples cannot be read again by their index")
    if source is None or not delivered:
        return replace(nothing, doubt="the loader is gone, or began before this cell")
    if not any(bound.suspect for bound in search.bounds):
        return replace(nothing, doubt="no layer with such a range is among your variables")
    batches = [_listed(indices) if source.batched else [indices] for indices in delivered]
    argument = search.argument
    if argument and not argument.bound.nan_only:
        job: child.Job = functools.partial(matching.match, source, batches, argument)
    else:
        job = functools.partial(
            bounds_check.check, source, batches[:2] if argument else batches, search.bounds
        )
    results, trouble = child.run(job, source, search.cancelled)
    checked = [each for each in results if isinstance(each, Checked)]
    singles = [each for each in checked if each.row is not None]
    nothing = replace(nothing, examined=len(singles), reader=_reader(source.dataset))
    blame = next((each for each in reversed(results) if isinstance(each, Blame)), None)
    many_passed = argument is None and track.delivered > LATE_BY
    for among in (_could_cause(singles, argument, batches), [each for each in checked if each.row is None]):
        blame = blame or judge.blame(among, search.bounds, many_passed)
        if argument:
            break
    if blame is None:
        return replace(nothing, doubt=trouble, repeatable=singles[0].repeatable if singles else None)
    return _surveyed(_culprit(blame, source, batches[blame.batch], nothing), blame, source, search)


def _could_cause(
    singles: list[Checked], argument: Argument | None, batches: list[list[Any]]
) -> list[Checked]:
    """On a CPU, a sample's NaN is to blame only if the loss's input has one in that sample's row."""
    if argument is None:
        return singles
    out_of_range = outside(argument.bound, argument.tensor)
    if out_of_range.dim() == 0 or len(out_of_range) != len(batches[0]):
        return singles if out_of_range.any() else []
    rows = out_of_range.reshape(len(out_of_range), -1).any(1).tolist()
    return [each for each in singles if each.row is not None and any(rows[each.row : each.row + 1])]


def _surveyed(culprit: Culprit, blame: Blame, source: Source, search: _Search) -> Culprit:
    """One batch is too few to tell how large the layer must be, so look at samples from all over."""
    if not (culprit.size and blame.value.isdecimal()):
        return culprit
    job = functools.partial(samples.survey, source, blame.part, blame.bound.ignored, _SURVEY)
    spans = child.run(job, source, search.cancelled, _SURVEY_S)[0] if blame.whole else []
    values = {int(blame.value), *(value for span in spans for value in span if math.isfinite(value))}
    values |= {search.argument.tensor.max().item()} if search.argument else set()
    from_one = len(spans) >= _FEWEST_SURVEYED and (min(values), max(values)) == (1, culprit.size)
    return replace(culprit, highest=int(max(values)), from_one=from_one)


def _listed(indices: Any) -> list[Any]:
    return indices.tolist() if hasattr(type(indices), "tolist") else list(indices)


def _culprit(blame: Blame, source: Source, batch: list[Any], base: Culprit) -> Culprit:
    indices = [batch[row] for row in blame.rows] or batch
    found = tuple(sample for index in indices for sample in as_samples(index))[:_MOST_SAMPLES]
    subsets = subset_chain(source.dataset)[1]
    return replace(
        _about(base, blame.bound, blame.value),
        samples=found,
        certain=bool(found) and not blame.doubt,
        doubt=blame.doubt if found else f"its key is {indices[0]!r:.60}, which is no number",
        part=blame.part,
        position=blame.position,
        inner_sample=index_below(subsets, found[0]) if subsets and found else None,
        by_collate=not blame.rows,
        repeatable=blame.repeatable,
    )


def _reader(dataset: Any) -> str:
    for node in walk([("", dataset)], limit=200, width=32, leaf=handle_kind):
        if kind := handle_kind(node.value):
            return {"hdf5": "h5py", "file": "an open file"}.get(kind, str(kind))
    names = {
        name for function in functions_of(subset_chain(dataset)[0]) for name in names_in(function.__code__)
    }
    return next((reader for reader in _READERS if reader in names), "")
