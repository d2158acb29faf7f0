"""mount-lost: a network or FUSE mount has stopped answering."""

from __future__ import annotations

import re

from nbguard.diagnoses.core import storage, wording
from nbguard.diagnoses.core.diagnosis import Diagnosis
from nbguard.diagnoses.core.failures import Failure
from nbguard.model.code import Error
from nbguard.model.evidence import Evidence
from nbguard.model.report import Finding, Fix
from nbguard.model.storage import LostMount, Mount
from nbguard.patterns import mount_errors
from nbguard.patterns.errors import says

_COLAB_DRIVE = re.compile(r"/content/g?drive(?=/|$)")
_NETWORKING = re.compile(
    r"sock|ssl|http|urllib|asyncio|zmq|connection|\.(send\w*|recv\w*|shutdown|getpeername)\("
)
_FILE_CALL = re.compile(r"\b(open|listdir|scandir|stat|getcwd|makedirs|mkdir|read|write|flush|save|load)\(")


def _from_the_text(text: str) -> LostMount | None:
    """Return what the error's words alone prove, as in a log. The mount's folder may be unknown."""
    path = mount_errors.file_named(text)
    if drive := _COLAB_DRIVE.match(path):
        return LostMount(Mount(drive[0], "fuse.drive"), path)
    if says(text, mount_errors.STALE) or (path and says(text, mount_errors.DISCONNECTED)):
        return LostMount(Mount(""), path)
    return None


def _from_the_traceback(error: Error) -> LostMount | None:
    """Return what a log's traceback shows, where its error names no file.

    Only a socket or a mount can be "not connected". So it is a mount if nothing in the traceback is about
    the network, and the code lies on Colab's Drive or its last line uses a file.
    """
    if not error.frames or not says(error.text, mount_errors.DISCONNECTED):
        return None
    if any(_NETWORKING.search(f"{frame.file} {frame.source}") for frame in error.frames):
        return None
    for frame in error.frames:
        if drive := _COLAB_DRIVE.match(frame.file):
            return LostMount(Mount(drive[0], "fuse.drive"), "")
    if _FILE_CALL.search(error.frames[-1].source):
        return LostMount(Mount(""), "")
    return None


def _mount_again(mount: Mount, is_disconnected: bool) -> Fix:
    if mount.kind == "fuse.drive" and mount.folder.startswith("/content/"):
        code = f"from google.colab import drive\n\ndrive.mount({mount.folder!r}, force_remount=True)"
        return Fix("Mount the Drive again, and then run the cell again", code)
    if is_disconnected and mount.is_fuse:
        return Fix(
            f"Unmount {mount.folder} with fusermount -u, and mount it again as you did before. "
            "Then run the cell again"
        )
    return Fix(
        f"Open the file again. If that fails too, mount {mount.folder or 'its folder'} again, or ask the "
        "machine's administrator to do so"
    )


def _explain(failure: Failure, evidence: Evidence) -> Finding | None:
    error = failure.error
    if error is None or failure.printed:
        return None
    ended_the_cell = evidence.error is not None and evidence.error.text == error.text
    lost = evidence.storage.lost if ended_the_cell else None
    if lost is None:
        lost = _from_the_text(failure.text)
    if lost is None and failure.logged:
        lost = _from_the_traceback(error)
    if lost is None:
        return None
    mount = lost.mount
    subject = f"The mount {mount.folder}" if mount.folder else "A mount"
    is_disconnected = bool(says(failure.text, (*mount_errors.DISCONNECTED, *mount_errors.ABORTED)))
    if is_disconnected:
        title = f"{subject} is no longer connected"
        why = "The program that serves its files has ended, or has lost its connection."
    elif says(failure.text, mount_errors.STALE):
        title = f"{subject} has lost a file that was in use"
        why = "Its server has restarted, or another machine has deleted or replaced that file or its folder."
    else:
        title = f"{subject} has failed with an input/output error"
        why = "Such a mount does this when its connection drops, or its server is too slow or refuses."
    if evidence.cell and not evidence.ending:
        why += " Your variables are still in memory."

    lines = []
    if lost.path:
        lines.append(f"The file is {lost.path}")
    if mount.folder:
        lines.append(f"The mount is {storage.described(mount)}")
    lines += [wording.headline(error), *wording.whereabouts(error.frames)[:1]]
    fixes = [_mount_again(mount, is_disconnected)]
    if any(frame.within("/torch/utils/data/_utils/fetch.py") for frame in error.frames):
        fixes.append(
            Fix("For next time, copy the data to a local disk, so that training no longer needs the mount")
        )
    return failure.finding("mount-lost", title, why, lines, fixes, at=error.frames)


MOUNT_LOST = Diagnosis(
    "mount-lost",
    priority=57,
    section="Host",
    manual="""A network or FUSE mount has gone: "Transport endpoint is not connected" for a file, "Stale file
    handle", or "Input/output error" on such a mount. No sample is blamed. The finding names the mount and
    the file, and for Colab's Drive it gives the code that mounts it again. The same errors from a socket or
    a local disk are no finding.""",
    phrases=mount_errors.MOUNT_ERRORS,
    explain=_explain,
)
