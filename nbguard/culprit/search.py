"""Find the sample behind an error that complains of a value."""

from __future__ import annotations

import contextlib
import re
from dataclasses import replace
from types import FrameType
from typing import Any

from nbguard.agent.handles import handle_kind
from nbguard.agent.objects import functions_of, names_in, walk
from nbguard.culprit import child, judge
from nbguard.culprit.bounds import Bound, failing_call, live_bounds
from nbguard.culprit.scan import Job, Scanned
from nbguard.loader.contents import subset_chain
from nbguard.loader.pool import as_samples, index_below
from nbguard.loader.recent import LATE_BY, Source
from nbguard.loader.track import Track
from nbguard.loader.variables import Variable
from nbguard.model.culprit import Culprit, Kind

_INDEXING = re.compile(
    r"index (-?\d+) (?:is out of bounds for dimension \d+ with size |out of range for tensor of size \[)(\d+)"
)
_READERS = ("h5py", "lmdb", "sqlite3", "zarr", "zipfile", "tarfile")
_MOST_SAMPLES, _SURVEY = 64, 128


def may_be_an_index(text: str) -> bool:
    """Plain tensor indexing. That is mostly an ordinary bug, and counts only if a sample holds the index."""
    return bool(_INDEXING.search(text))


def find(
    kind: Kind | None,
    error: Exception,
    late: bool,
    tracks: list[Track],
    candidates: list[Variable],
    frames: list[FrameType],
) -> Culprit | None:
    """`late`: it came from a GPU, and so not from the call that failed. `kind` is None if unknown."""
    bounds = live_bounds((kind,) if kind else ("index", "label", "probability"), candidates, frames)
    exact = failing_call(kind, error, candidates, bounds) if kind and not late else None
    if not (kind or late) and (match := _INDEXING.search(str(error))):
        exact = Bound("index", int(match[2]), "the tensor that it indexes", values=(match[1],))
    nothing = Culprit(kind or "index", doubt="no DataLoader had delivered a batch in this cell")
    if exact:
        nothing = replace(
            nothing, layer=exact.layer, size=exact.size or None, value="".join(exact.values[:1])
        )
    # The error may come from the loader that was used last, or one zipped with it, or the one before.
    attempts = []
    for track in tracks:
        attempts.append(_search(track, [exact] if exact else bounds, late, nothing))
        if attempts[-1].samples:
            return attempts[-1]
    return (attempts[0] if attempts else nothing) if kind or late else None


def _search(track: Track, bounds: list[Bound], late: bool, nothing: Culprit) -> Culprit:
    loader, nothing = track.loader(), replace(nothing, loader=track.key)
    source = track.recent.source or (Source.of(loader, track.num_workers) if loader is not None else None)
    delivered = track.recent.delivered(track.batch)[::-1]  # the newest first
    if track.iterable:
        return replace(nothing, doubt="an iterable dataset's samples cannot be read again by their index")
    if source is None or not delivered:
        return replace(nothing, doubt="the loader is gone, or began before this cell")
    if not bounds:
        return replace(nothing, doubt="no layer with such a range is among your variables")
    batches = [
        _listed(indices) if source.batched else [indices] for indices in delivered[: LATE_BY if late else 2]
    ]
    results: list[Scanned] = []
    trouble = ""
    try:
        with contextlib.closing(child.scanned(Job(source, batches, bounds))) as scanning:
            for result in scanning:
                if not late and result.batch and judge.suspects(results, bounds, False)[0]:
                    break  # on the CPU it is the newest batch that failed, unless a wrapper reads ahead
                results.append(result)
    except child.Unfinished as reason:
        trouble = str(reason)
    singles = [result for result in results if result.index is not None]
    nothing = replace(nothing, examined=len(singles), reader=_reader(source.dataset))
    many_passed = late and track.delivered > LATE_BY
    for among in (singles, [result for result in results if result.index is None]):
        pairings, clear = judge.suspects(among, bounds, many_passed)
        if pairings:
            culprit = _culprit(pairings[0], clear, source, batches, nothing)
            count = (track.total - 1 if track.total else 0) * len(batches[-1])
            return replace(culprit, from_one=_from_one(culprit, pairings[0].bound, source, count))
    return replace(nothing, doubt=trouble, repeatable=singles[0].repeatable if singles else None)


def _from_one(culprit: Culprit, bound: Bound, source: Source, count: int) -> bool:
    """One batch is too few to tell, so look at samples from all over the dataset."""
    if culprit.value != str(culprit.size) or not culprit.samples:
        return False
    survey = [[index] for index in range(0, count, count // _SURVEY + 1)]
    results: list[Scanned] = []
    with contextlib.suppress(child.Unfinished):
        results.extend(child.scanned(Job(source, survey, [bound])))
    return judge.counted_from_one(results, culprit.part, bound.size)


def _listed(indices: Any) -> list[Any]:
    return indices.tolist() if hasattr(type(indices), "tolist") else list(indices)


def _culprit(
    pairing: judge.Pairing, clear: bool, source: Source, batches: list[list[Any]], base: Culprit
) -> Culprit:
    offences, bound = pairing.earliest, pairing.bound
    offences = [offence for offence in offences if offence[1].value in bound.values] or offences
    scanned, fit = offences[0]
    by_collate = scanned.index is None
    indices = batches[scanned.batch] if by_collate else [each.index for each, _ in offences]
    samples = tuple(sample for index in indices for sample in as_samples(index))[:_MOST_SAMPLES]
    doubts = ["its transforms are random, so it reads differently each time"] * (scanned.repeatable is False)
    doubts += ["this part of the batch may be meant for another layer"] * (not clear)
    subsets = subset_chain(source.dataset)[1]
    return replace(
        base,
        kind=bound.kind,
        samples=samples,
        certain=not doubts,
        doubt=", and ".join(doubts) if samples else f"its key is {scanned.index!r:.60}, which is no number",
        value=fit.value,
        part=fit.part,
        position=fit.position,
        inner_sample=index_below(subsets, samples[0]) if subsets and samples else None,
        layer=bound.layer or ("the loss's input" if bound.nan_only else "the loss's target"),
        size=bound.size or None,
        by_collate=by_collate,
        repeatable=scanned.repeatable,
    )


def _reader(dataset: Any) -> str:
    for node in walk([("", dataset)], limit=200, width=32, leaf=handle_kind):
        if kind := handle_kind(node.value):
            return {"hdf5": "h5py", "file": "an open file"}.get(kind, str(kind))
    names = {
        name for function in functions_of(subset_chain(dataset)[0]) for name in names_in(function.__code__)
    }
    return next((reader for reader in _READERS if reader in names), "")
