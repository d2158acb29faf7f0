"""disk-full: a write failed for lack of space or quota."""

from __future__ import annotations

from nbguard.diagnoses.core import wording
from nbguard.diagnoses.core.diagnosis import Diagnosis
from nbguard.diagnoses.core.error_patterns import says
from nbguard.diagnoses.core.failures import Failure
from nbguard.model.evidence import Evidence
from nbguard.model.report import Finding, Fix

_NO_ROOM = ("No space left on device", "[Errno 28]", "Disk quota exceeded", "[WinError 112]")
# torch.save drops the system's reason, and says only that its file came out short.
_CUT_SHORT = ("PytorchStreamWriter failed writing file", "] . unexpected pos")
_FREE = "import shutil\n\nprint(f\"{shutil.disk_usage('.').free / 2**30:.1f} GiB free in this folder\")"


def _explain(failure: Failure, evidence: Evidence) -> Finding | None:
    error = failure.error
    # With no room in /dev/shm for a semaphore, or no watch left for a file, the system says the same.
    if error is None or failure.printed or says(failure.text, ("inotify", "shared memory", "</torch_")):
        return None
    if any(frame.within("/multiprocessing/synchronize.py") for frame in error.frames):
        return None
    certain = says(failure.text, _NO_ROOM)
    return failure.finding(
        "disk-full",
        "The disk is full, or your quota is used up" if certain else "torch.save could not finish its file",
        ("" if certain else "The usual cause is a full disk, or a quota that is used up. ")
        + "The file that was being written is incomplete, and may have replaced an earlier one of that name.",
        [wording.headline(error), *wording.whereabouts(error.frames)[:1]],
        [Fix("Delete old checkpoints and caches, or save to another disk, and then save again", _FREE)],
    )


DISK_FULL = Diagnosis(
    "disk-full",
    rank=55,
    section="Host",
    manual="""A write failed for lack of space or quota. `torch.save` says only "unexpected pos" or "failed
    writing file", and the finding then gives a full disk as the usual cause.""",
    phrases=(*_NO_ROOM, *_CUT_SHORT),
    explain=_explain,
)
