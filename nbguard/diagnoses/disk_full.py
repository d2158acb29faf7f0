"""disk-full: a write failed for lack of space or quota, or soon will."""

from __future__ import annotations

import os
from collections.abc import Iterator

from nbguard.diagnoses.core import wording
from nbguard.diagnoses.core.diagnosis import Diagnosis
from nbguard.diagnoses.core.failures import Failure
from nbguard.model.evidence import Evidence
from nbguard.model.report import Finding, Fix
from nbguard.model.training import Disk
from nbguard.model.units import size
from nbguard.patterns.errors import NO_ROOM, SAVE_CUT_SHORT, says

_NEXT_TO_NOTHING = 2**20  # a disk with fewer free bytes than this counts as full
_PLENTY = 2**30  # with more free bytes than this after the failure, the disk is no longer full
_SAFELY = Fix(
    "In future, save under another name first, and then call os.replace, so that a good file is never lost"
)


def _free_space(disk: Disk | None) -> str:
    """Return code that prints the space left on the disk that was written to, or else on this folder's."""
    folder = os.path.dirname(disk.path if disk else "") or "."
    return f'import shutil\n\nprint(round(shutil.disk_usage({folder!r}).free / 2**30, 1), "GiB free")'


def _explain(failure: Failure, evidence: Evidence) -> Finding | None:
    error = failure.error
    # With no room in /dev/shm for a semaphore, or no watch left for a file, the system says the same.
    if error is None or failure.printed or says(failure.text, ("inotify", "shared memory", "</torch_")):
        return None
    if any(frame.within("/multiprocessing/synchronize.py") for frame in error.frames):
        return None
    disk = evidence.training.disk
    if evidence.ending or failure.in_another_program or (disk and disk.next_needs):
        disk = None  # those figures are not about this write
    certain = says(failure.text, NO_ROOM) or (disk and disk.free < _NEXT_TO_NOTHING)
    has_room = disk is not None and disk.free > _PLENTY
    why = ""
    if has_room:
        why = (
            "That disk has room now, so look for a quota, or for a huge temporary file that has since gone. "
        )
    elif not certain:
        why = "The usual cause is a full disk, or a quota that is used up. "
    why += "The file that was being written is incomplete"
    why += "." if disk else ", and may have replaced an earlier one of that name."
    if evidence.cell and not (evidence.ending or failure.in_another_program):
        why += " Your model is still in memory, so nothing is lost while this kernel runs."
    lines = _facts(disk) if disk else []
    lines += [wording.headline(error), *wording.whereabouts(error.frames)[:1]]
    if failure.child:
        lines.append(f"That ended {failure.child.command}")
    summary = "Delete old checkpoints and caches, or save to another disk, and then save again. "
    summary += "This code shows the free space"
    fixes = [Fix(summary, _free_space(disk))]
    if disk and disk.replaced:
        fixes.append(_SAFELY)
    title = (
        "The disk is full, or your quota is used up" if certain else "torch.save could not finish its file"
    )
    return failure.finding("disk-full", title, why, lines, fixes, at=error.frames)


def _facts(disk: Disk) -> list[str]:
    lines = [f"It was writing {disk.path}", f"That disk has {size(disk.free)} left, of {size(disk.total)}"]
    if disk.replaced:
        lines.append(
            f"The failed write has destroyed the earlier checkpoint of that name ({size(disk.replaced)})"
        )
    if disk.written_in_all:
        files = ", ".join(f"{path} ({size(amount)})" for path, amount in disk.written)
        lines.append(
            f"During this cell, {size(disk.written_in_all)} was written near there. The largest: {files}"
        )
    return lines


def _watch(evidence: Evidence) -> Iterator[Finding]:
    if (kept := evidence.training.checkpoint) and kept.no_room:
        fix = Fix(
            "Free some space there, from the file browser or a terminal. The next copy will then be written"
        )
        why = "The training goes on, and any earlier checkpoint is not damaged."
        yield Finding(
            "disk-full",
            "warning",
            "There is no room for the checkpoint",
            (kept.folder, kept.no_room),
            (fix,),
            why,
        )
    if (disk := evidence.training.disk) and disk.free < disk.next_needs:
        yield Finding(
            "disk-full",
            "warning",
            "The next checkpoint will not fit on the disk",
            (f"{disk.path} takes {size(disk.next_needs)}, and {size(disk.free)} is left",),
            (
                Fix(
                    "Delete older checkpoints now, from the file browser or a terminal. "
                    "The training need not stop"
                ),
            ),
            "Each checkpoint so far has gone into a new file.",
            forecast=True,
        )


DISK_FULL = Diagnosis(
    "disk-full",
    priority=55,
    section="Host",
    manual="""A write failed for lack of space or quota. `torch.save` says only "unexpected pos" or "failed
    writing file". The finding has the path, the space left, what this cell has written near there, and
    whether an earlier checkpoint was destroyed. It is a warning when the next file of a series from
    `torch.save` will not fit.""",
    phrases=(*NO_ROOM, *SAVE_CUT_SHORT),
    explain=_explain,
    watch=_watch,
)
