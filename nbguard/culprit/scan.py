"""In the disposable child: fetch samples, and hold each of their parts against each bound."""

from __future__ import annotations

import contextlib
import random
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from nbguard.agent.objects import is_a, is_tensor, walk
from nbguard.culprit.bounds import Bound, as_text, outside
from nbguard.loader.recent import Source

_MOST_PARTS = 512  # of one sample


@dataclass(frozen=True)
class Job:
    source: Source
    batches: list[list[Any]]  # in the order to examine them
    bounds: list[Bound]


@dataclass(frozen=True)
class Fit:
    """One part of one sample, against one bound."""

    part: str
    bound: int
    count: int
    bad: int
    lowest: float  # of the values inside the bound
    highest: float
    whole: bool  # its values are whole numbers
    value: str = ""  # the first bad one
    position: tuple[int, ...] = ()


@dataclass(frozen=True)
class Scanned:
    batch: int  # its place in the job
    index: Any  # None for the batch as a whole, once collated
    fits: tuple[Fit, ...]
    repeatable: bool | None = None


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    import torch

    def leaf(each: Any) -> bool:
        return is_tensor(each) or is_a(each, "numpy", "ndarray", "generic") or _is_numbers(each)

    for node in walk([("batch", value)], limit=_MOST_PARTS, width=_MOST_PARTS, leaf=leaf):
        with contextlib.suppress(Exception):  # text, objects, or a kind of number that has no order
            if leaf(node.value):
                tensor = torch.as_tensor(node.value).detach()
                if tensor.numel() and tensor.dtype != torch.bool and tensor.device.type == "cpu":
                    # Narrow integers would wrap when compared with a bound.
                    yield node.path, tensor if tensor.is_floating_point() else tensor.long()


def _is_numbers(value: Any) -> bool:
    return type(value) in (list, tuple) and bool(value) and all(type(item) in (int, float) for item in value)


def _fits(value: Any, bounds: list[Bound], single: bool) -> Iterator[Fit]:
    for path, tensor in _parts(value):
        whole = not tensor.is_floating_point() or bool((tensor.nan_to_num() % 1 == 0).all())
        tensor = tensor.squeeze() if single else tensor
        for number, bound in enumerate(bounds):
            if not (tensor.is_floating_point() if bound.nan_only else whole or bound.kind == "probability"):
                continue
            mask = outside(bound, tensor)
            inside = tensor[~outside(Bound(bound.kind, bound.size), tensor)]
            span = (float(inside.min()), float(inside.max())) if inside.numel() else (0.0, 0.0)
            fit = Fit(path, number, tensor.numel(), int(mask.sum()), *span, whole)
            if fit.bad:
                position = tuple(mask.nonzero()[0].tolist())
                fit = replace(fit, value=as_text(tensor[position].item()), position=position)
            yield fit


def _fetch(source: Source, indices: list[Any]) -> Any:
    if not source.batched:
        return source.dataset[indices[0]]
    many = getattr(source.dataset, "__getitems__", None)
    return many(indices) if many else [source.dataset[index] for index in indices]


def _one(source: Source, index: Any) -> Any:
    fetched = _fetch(source, [index])
    try:
        return source.collate_fn(fetched)
    except Exception:  # it cannot make a batch of one
        return fetched


def _fingerprints(value: Any) -> dict[str, int]:
    return {
        path: zlib.crc32(repr(t.double().flatten()[:4096].tolist()).encode()) for path, t in _parts(value)
    }


def _repeats(source: Source, index: Any, first: Any, parts: set[str]) -> bool:
    """Whether those parts come out the same each time; all parts, if none is named."""
    prints = [_fingerprints(each) for each in (first, _one(source, index), _one(source, index))]
    return all(each.get(part) == prints[0].get(part) for each in prints for part in parts or prints[0])


def _pose_as_worker(source: Source) -> None:
    import torch
    from torch.utils.data._utils import worker

    torch.set_num_threads(1)  # a thread pool does not survive fork
    torch.set_grad_enabled(False)
    random.seed()
    if source.num_workers:
        info = worker.WorkerInfo(id=0, num_workers=source.num_workers, seed=0, dataset=source.dataset)
        worker._worker_info = info
        if source.init_fn:
            source.init_fn(0)


def scan(job: Job) -> Iterator[Scanned]:
    source, rechecks = job.source, 0
    _pose_as_worker(source)
    for number, indices in enumerate(job.batches):
        for at, index in enumerate(indices):
            value = _one(source, index)
            fits = tuple(_fits(value, job.bounds, single=source.batched))
            # A part that is mostly outside a bound is not meant for that layer, and not worth a second look.
            odd = {fit.part for fit in fits if fit.bad and (fit.count == 1 or fit.bad < fit.count * 0.7)}
            again = (bool(odd) and rechecks < 64) or (number, at) == (0, 0)
            rechecks += again
            yield Scanned(number, index, fits, _repeats(source, index, value, odd) if again else None)
        if len(indices) > 1:
            with contextlib.suppress(Exception):
                whole = source.collate_fn(_fetch(source, indices))
                yield Scanned(number, None, tuple(_fits(whole, job.bounds, single=False)))
