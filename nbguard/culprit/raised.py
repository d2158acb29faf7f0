"""From an error inside a loader to the sample at fault, by trying it and others again in the child."""

from __future__ import annotations

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from nbguard.agent import failing, shapes
from nbguard.agent.facts import chain
from nbguard.agent.frames import locals_of
from nbguard.culprit import child, records
from nbguard.loader.recent import Source
from nbguard.loader.track import Track
from nbguard.model.samples import BadSample

_OTHERS = 24
_ENOUGH_S = 3.0


def _note_of(error: BaseException) -> tuple[dict[str, Any], str] | None:
    """What was seen where it was raised, and the name of its class there."""
    for each in chain(error):
        if note := failing.examine(each):
            return note, type(each).__name__
        for frame, _ in traceback.walk_tb(each.__traceback__):
            wrapper = locals_of(frame).get("self") if frame.f_code.co_name == "reraise" else None
            if note := getattr(wrapper, failing.NOTE, None):
                return note, getattr(wrapper, "exc_type", type(each)).__name__
    return None


def find(error: BaseException, track: Track, cancelled: Callable[[], bool]) -> BadSample | None:
    if (noted := _note_of(error)) is None:
        return None
    note, kind = noted
    first = BadSample(
        note["stage"],
        tuple(note["batch"]),
        tuple(note["odd"]),
        note.get("file", ""),
        differs=next(iter(note["odd"].values()), ""),
        varies=note.get("varies", ""),
        loader=track.key,
    )
    loader = track.loader()
    source = track.recent.source or (Source.of(loader, track.num_workers) if loader is not None else None)
    if source is None or track.iterable or not first.batch:
        return first
    job = functools.partial(_loading if first.stage == "load" else _collating, source, first, kind)
    found: BadSample = [first, *child.run(job, source, cancelled, _ENOUGH_S)[0]][-1]
    own_collate = getattr(source.collate_fn, "__name__", "") != "default_collate"
    # A collate function may refuse a batch for its own reasons, so only a trial can blame the odd one.
    if found.alike * 3 >= max(found.tried, 6) or (
        found.stage == "collate" and own_collate and not found.repeats
    ):
        file = found.file if found.stage == "load" else ""
        return replace(found, samples=(), differs="", file=file)
    if found.samples:
        dataset, index = records.beneath(source.dataset, found.samples[0])
        inner = "" if dataset is source.dataset else f"item {index} of its {type(dataset).__name__}"
        return replace(found, inner=inner)
    return found


def _others(source: Source, batch: tuple[int, ...]) -> list[int]:
    """From all over the dataset, in an order in which any first few are spread too."""
    count = len(source.dataset)
    spread = dict.fromkeys(int(count * (step * 0.618034 % 1)) for step in range(1, 3 * _OTHERS))
    return [index for index in spread if index not in batch][:_OTHERS]


def _loading(source: Source, found: BadSample, kind: str) -> Iterator[BadSample]:
    reader = records.Reader(source.dataset)

    def fails(index: int) -> bool:
        try:
            reader.load(index)
        except Exception as error:
            return type(error).__name__ == kind
        return False

    culprit = next(filter(fails, found.samples or found.batch), None)
    samples = found.samples if culprit is None else (culprit,)
    file = found.file or (reader.files.get(samples[0], "") if samples else "")
    yield (found := replace(found, samples=samples, file=file, repeats=culprit is not None))
    for index in _others(source, samples):
        yield (found := replace(found, tried=found.tried + 1, alike=found.alike + fails(index)))


def _collating(source: Source, found: BadSample, kind: str) -> Iterator[BadSample]:
    reader = records.Reader(source.dataset)
    batch = found.batch

    def collates(indices: list[int]) -> bool:
        samples = list(map(reader.load, indices))
        try:
            source.collate_fn(samples if source.batched else samples[0])
        except Exception:
            return False
        return True

    if collates(list(batch)):  # a random transform has made the odd one
        yield replace(found, repeats=False, file=reader.files[found.samples[0]] if found.samples else "")
        return
    forms = [shapes.forms(reader.load(index)) for index in batch]
    others = _others(source, batch)[: _OTHERS if source.batched else 0]
    for index in others:
        with contextlib.suppress(Exception):  # that is another fault
            forms.append(shapes.forms(reader.load(index)))
    odd, varies = shapes.odd_ones(forms)
    odd = {at: how for at, how in odd.items() if at < len(batch)}
    sound = [index for at, index in enumerate(batch) if at not in odd] or others[:2]
    if not (odd and sound and collates(sound)):
        yield replace(found, samples=(), differs="", varies=varies, repeats=True)
        return
    # One may be odd in a way that the collate function takes.
    odd = {at: how for at, how in odd.items() if not collates([*sound[:3], batch[at]])} or odd
    samples = tuple(batch[at] for at in sorted(odd))
    yield replace(
        found, samples=samples, differs=odd[min(odd)], file=reader.files[samples[0]], varies="", repeats=True
    )
