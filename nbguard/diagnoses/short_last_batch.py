"""short-last-batch: full batches passed, and the short final one failed."""

from __future__ import annotations

import math
import re
from dataclasses import replace

from nbguard.diagnoses.core import wording
from nbguard.diagnoses.core.diagnosis import Diagnosis, in_a_log
from nbguard.diagnoses.core.failures import Failure
from nbguard.model.code import Error, own_frame
from nbguard.model.culprit import LastBatch
from nbguard.model.evidence import Evidence, Loader
from nbguard.model.report import Finding, Fix
from nbguard.model.traits import Trait
from nbguard.model.units import counted
from nbguard.patterns.errors import CUDA, GPU_OUT_OF_MEMORY, says

_ONE_VALUE = ("Expected more than 1 value per channel",)  # BatchNorm's error for a batch of one sample
_OF_SHAPES = re.compile(
    r"\b(shapes?|sizes?|dim|dimensions?|batch|broadcast|0-d|0-dim|out of bounds|elements|Size)\b|batch_size"
    r"|tuple index out of range|missing \d+ required positional"
)
_ANY_SIZE = Fix(
    "Or keep every sample: take the size from the batch, as in x.view(x.size(0), -1), and name the "
    "dimension to squeeze, as in x.squeeze(1)"
)
WHY = "The last batch of an epoch holds whatever samples are left over, so it can be smaller than the rest."


def drop(loader: Loader | None) -> Fix:
    summary = "Leave the short batch out (when shuffling, other samples are left out each epoch)"
    return wording.with_settings(loader, summary, drop_last=True)


def _could_come_of_size(error: Error) -> bool:
    """Return whether a batch of another size could cause this error.

    Code that runs only at the end of an epoch fails on the last batch too, for reasons of its own.
    """
    if says(error.text, GPU_OUT_OF_MEMORY):
        return False
    if says(error.text, CUDA):
        return True
    top = error.frames[-1] if error.frames else None
    raised_by_user = top is not None and top.origin == "user" and top.source.startswith("raise")
    if error.kind == "AssertionError" or raised_by_user:
        return top is not None and bool(re.search(r"shape|size\(|len\(|batch_size", top.source))
    if error.kind not in ("RuntimeError", "ValueError", "IndexError", "TypeError"):
        return False
    return bool(_OF_SHAPES.search(error.message) or says(error.message, _ONE_VALUE))


def shares(samples: int, devices: int) -> list[int]:
    """Return how many samples each GPU gets when DataParallel splits a batch."""
    each = math.ceil(samples / devices)
    return [min(each, samples - start) for start in range(0, samples, each)]


def _better_size(total: int, short: LastBatch) -> int | None:
    """Return the nearest batch size that gives each GPU two samples or more, in the last batch too."""
    near = sorted(
        range(max(2, short.batch_size // 2), short.batch_size * 2),
        key=lambda size: abs(size - short.batch_size),
    )
    for size in near:
        splits = [shares(count, short.devices) for count in (size, total % size or size)]
        if all(len(split) == short.devices and min(split) > 1 for split in splits):
            return size
    return None


def infer(failure: Failure, evidence: Evidence) -> Finding | None:
    short = evidence.blame.last_batch
    error = failure.error
    if short is None or error is None or error is not evidence.error or not _could_come_of_size(error):
        return None
    left = len(short.samples)
    loader = next((each for each in evidence.loaders if each.key == short.loader), None)
    total = short.full_batches * short.batch_size + left
    split = shares(left, short.devices)
    lines = [
        f"{total:,} samples = {short.full_batches:,} batches of {short.batch_size}, which passed, + "
        f"{left} left over"
    ]
    if short.devices > 1:
        lines.append(f"DataParallel splits that over {short.devices} GPUs as {' + '.join(map(str, split))}")
    lines.append(wording.headline(error))
    frames = () if says(error.text, CUDA) else error.frames
    if own := own_frame(frames):
        lines.append(f"At {own.quoted}")
    keep = []
    if not says(error.message, _ONE_VALUE):  # no change of shape helps BatchNorm
        keep.append(_ANY_SIZE)
    too_few_for_a_gpu = min(split) == 1 or len(split) < short.devices
    if too_few_for_a_gpu and (size := _better_size(total, short)):
        summary = f"Or keep every sample, and leave {total % size or 'none'} over"
        keep.insert(0, wording.with_settings(loader, summary, batch_size=size))
    title = f"The error came on the last batch, which has only {counted(left, 'sample')}"
    if short.devices > 1 and left == short.devices:
        title += ", one on each GPU"
    finding = failure.finding("short-last-batch", title, WHY, lines, [drop(loader), *keep], at=frames)
    return replace(finding, samples=short.samples[:64])


SHORT_LAST_BATCH = Diagnosis(
    "short-last-batch",
    priority=160,
    section="Data",
    manual="""A shape error or a CUDA error came on the first short batch, after full ones had passed. The
    finding shows the arithmetic, for each GPU under DataParallel. Use `drop_last=True`, or the batch size
    that it suggests, which keeps every sample.""",
    phrases=_ONE_VALUE,
    explain=in_a_log(
        "short-last-batch",
        "BatchNorm got a batch of one sample, which is most often the last of an epoch",
        WHY,
        drop(None),
        Fix("Or keep every sample, with a batch size that leaves at least 2 over"),
    ),
    infer=infer,
    traits=Trait.NEEDS_RESTART,
)
