"""slow-loader: the loop spends its time waiting for data, batch after batch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from nbguard.diagnoses.core import storage, whereabouts, wording
from nbguard.diagnoses.core.diagnosis import Diagnosis
from nbguard.model.evidence import Evidence, HotLine, Loader
from nbguard.model.report import Finding, Fix
from nbguard.model.storage import MountReads
from nbguard.model.traits import Trait
from nbguard.model.units import counted, duration

# A loader is slow if the loop waits for more than this share of its time, after so many seconds and batches.
_SLOW_SHARE = 0.5
_SLOW_AFTER_S = 10.0
_SLOW_AFTER_BATCHES = 10
_RESTARTS_SHARE = 0.3  # of the whole run, for the starting of workers to be worth a note by itself
# Shares of the wait.
_MAIN_CAUSE = 0.5
_MINOR_CAUSE = 0.2

_FEWER_PIECES = Fix(
    "Return each sample as a few tensors. Many small tensors, long lists and other Python objects are slow "
    "to pass from a worker"
)


def _watch(evidence: Evidence) -> Iterator[Finding]:
    for loader in evidence.loaders:
        if whereabouts.has_left(loader, evidence.waits.where):
            continue
        reads = evidence.storage.reads
        if reads and reads.loader != loader.key:
            reads = None
        if reads and storage.holds_up_loading(reads):
            continue  # slow-storage tells of it
        if _restarts_share(loader) >= _MAIN_CAUSE:
            matters = loader.starting_for >= _RESTARTS_SHARE * evidence.elapsed
            if matters and loader.active_for > _SLOW_AFTER_S:
                yield _slow_restarts(loader, evidence.cell)
        elif _is_slow(loader):
            yield _slow_loader(loader, reads, evidence)


def _waited(loader: Loader) -> float:
    return loader.active_for * loader.wait_share


def _share_of_wait(loader: Loader, seconds: float) -> float:
    waited = _waited(loader)
    return min(1.0, seconds / waited) if waited else 0.0


def _restarts_share(loader: Loader) -> float:
    """Return the share of the wait that goes to starting workers, if they are started again and again."""
    return _share_of_wait(loader, loader.starting_for) if loader.starts > 1 else 0.0


def _is_slow(loader: Loader) -> bool:
    """Return whether the loop waits batch after batch.

    One hang, or a slow start, is no reason to speed a dataset up.
    """
    excused = loader.stalled_for
    if loader.starts == 1:
        excused = max(excused, loader.starting_for)
    active = loader.active_for - excused
    waited = _waited(loader) - excused
    return (
        active > _SLOW_AFTER_S and waited > _SLOW_SHARE * active and loader.delivered >= _SLOW_AFTER_BATCHES
    )


def _restarts_line(loader: Loader) -> str:
    return (
        f"Its workers have been started {loader.starts} times. Starting and ending them took about "
        f"{duration(loader.starting_for)}, which is {_restarts_share(loader):.0%} of the wait"
    )


def _keep_workers(loader: Loader, cell: str) -> Fix:
    caution = ". Caution: they will not see changes that you make to the dataset between epochs"
    if loader.remade:
        summary = "Make the DataLoader once, before the loop, and give it persistent_workers=True"
        return Fix(f"{summary}, so that its workers are kept{caution}")
    fix = wording.with_settings(
        loader, "Keep the workers from one epoch to the next", persistent_workers=True
    )
    return replace(fix, summary=fix.summary + caution, code=fix.code if cell else "")


def _slow_restarts(loader: Loader, cell: str) -> Finding:
    if loader.start_method == "fork":
        why = "Each epoch begins with new workers."
    else:
        why = "Each epoch begins with new workers. Each is a new Python process, which must import torch "
        why += "and receive its own copy of the dataset."
    if loader.has_init_fn:
        why += " Each also runs your worker_init_fn."
    share = min(1.0, loader.starting_for / loader.active_for)
    return Finding(
        "slow-loader",
        "note",
        f"The loop spends {share:.0%} of its time starting the loader's workers again for each epoch",
        (
            _restarts_line(loader),
            f"{counted(loader.num_workers, 'worker')}, started by {loader.start_method}",
        ),
        (_keep_workers(loader, cell), _no_workers(loader, cell)),
        why,
        loader=loader.key,
    )


def _no_workers(loader: Loader, cell: str) -> Fix:
    summary = "Or try it with num_workers=0, which is faster when samples load quickly"
    if loader.has_init_fn:
        summary += ". Caution: your worker_init_fn will not run"
    return wording.with_workers(cell, 0, summary)


def _faster_line(hot: HotLine) -> Fix:
    """Return the advice for the line where most of the loading time goes."""
    place = hot.frame.place
    match hot.work:
        case "sampler":
            return Fix(
                f"Make the sampler faster, at {place}. It runs outside the workers, so more do not help"
            )
        case "collate":
            return Fix(f"Do less in the collate_fn, at {place}")
        case "download":
            return Fix(f"Download the data once, before the loop, and not for each sample at {place}")
        case "decode":
            return Fix(
                f"The time goes to decoding, at {place}. Save smaller or decoded images once, and load those"
            )
        case "sleep":
            return Fix(f"Remove or shorten the sleep at {place}")
    return Fix(
        f"Make {place} faster. If it gives the same result in each epoch, do it once and save the result"
    )


def _more_workers(loader: Loader, hot: HotLine | None, evidence: Evidence) -> list[Fix]:
    """Return a fix that doubles the workers, if they can share the work and have the cores for it."""
    if loader.iterable:
        return []
    if not loader.num_workers and any("cuda" in each.frame.source for each in loader.hot_lines):
        return []  # a forked worker cannot use the GPU
    more = max(2, loader.num_workers * 2)
    most = evidence.cores
    if hot and hot.work == "download":  # a worker that waits needs no core
        most *= 2
    if more > most or (loader.total is not None and loader.total <= max(1, loader.num_workers)):
        return []
    return [wording.with_workers(evidence.cell, more, f"Try {more} workers")]


def _slow_loader(loader: Loader, reads: MountReads | None, evidence: Evidence) -> Finding:
    hot = loader.hot_lines[0] if loader.hot_lines else None
    idle_share = _share_of_wait(loader, loader.idle_for)
    lines = [f"{each.share:.0%} of the loading is at {each.frame.quoted}" for each in loader.hot_lines]
    if hot and hot.work == "sampler":
        fixes = [_faster_line(hot)]
    elif idle_share >= _MAIN_CAUSE:
        lines = [f"For {idle_share:.0%} of the wait, the workers had nothing to load"]
        fixes = [_FEWER_PIECES, _no_workers(loader, evidence.cell)]
    elif hot:
        fixes = [*_more_workers(loader, hot, evidence), _faster_line(hot)]
    else:
        wherever = Fix(
            "Do less for each batch. Work that gives the same result in each epoch can be done once"
        )
        fixes = [*_more_workers(loader, None, evidence), wherever]
    if reads and reads.share_of_loading >= _MINOR_CAUSE:
        lines.append(
            f"{reads.share_of_loading:.0%} of the wait is for files on {storage.described(reads.mount)}"
        )
        fixes.append(storage.copy_to_local_disk(reads))
    if _restarts_share(loader) >= _MINOR_CAUSE:
        lines.append(_restarts_line(loader))
        fixes.insert(0, _keep_workers(loader, evidence.cell))
    lines.append(f"{counted(loader.num_workers, 'worker')}, {loader.rate:.1f} batches a second")
    return Finding(
        "slow-loader",
        "note",
        f"The loop spends {loader.wait_share:.0%} of its time waiting for data",
        tuple(lines),
        tuple(fixes),
        loader=loader.key,
        excerpt=hot.frame.excerpt if hot and idle_share < _MAIN_CAUSE else None,
    )


SLOW_LOADER = Diagnosis(
    "slow-loader",
    priority=330,
    section="Loader",
    manual="""A note: one batch is late, or the loop has spent over half of its time waiting for data,
    apart from its longest wait. It names the lines where the time goes, from stacks that are sampled only
    while it is slow, and its advice is for that work: the dataset, a download, the `collate_fn`, the
    sampler, or passing batches from the workers. Where starting the workers for each epoch takes half of the
    wait and 30% of the run, it says so, and offers `persistent_workers`. A slow mount is
    [`slow-storage`](#slow-storage).""",
    watch=_watch,
    traits=Trait.SLOW,
)
