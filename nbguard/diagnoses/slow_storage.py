"""slow-storage: the time goes to opening or reading files on a network or FUSE mount."""

from __future__ import annotations

from collections.abc import Iterator

from nbguard.diagnoses.core import storage, wording
from nbguard.diagnoses.core.diagnosis import Diagnosis, Explain
from nbguard.model.evidence import Evidence
from nbguard.model.report import Finding, Fix
from nbguard.model.storage import MountReads
from nbguard.model.traits import Trait
from nbguard.model.units import duration

_AFTER_S = 8.0  # less than a slow loader's, so that this note comes first
_LOADERS_SHARE = 0.25  # of the cell's time
_CELLS_SHARE = 0.5
_MANY_FILES = 8  # a copy gains nothing where a few large files are read once, such as a model's weights

_ONE_ARCHIVE = Fix(
    "Copying many small files is as slow as reading them once. So for next time, keep them on the mount as "
    "one zip or tar file, and unpack that to a local disk with shutil.unpack_archive"
)


def _is_slow(reads: MountReads) -> bool:
    if reads.seconds < _AFTER_S:
        return False
    if reads.loader is not None:
        return storage.holds_up_loading(reads) and reads.share >= _LOADERS_SHARE
    return reads.share >= _CELLS_SHARE and (reads.listing or reads.files >= _MANY_FILES)


def _watch(evidence: Evidence) -> Iterator[Finding]:
    reads = evidence.storage.reads
    if reads is None or not _is_slow(reads):
        return
    doing = "listing folders" if reads.listing else "opening and reading files"
    lines = [
        f"In the last {duration(reads.seconds)}, {reads.share:.0%} of the time went to {doing} on "
        f"{storage.described(reads.mount)}",
        f"The latest was {reads.example}",
    ]
    line = reads.line
    for loader in evidence.loaders:
        if line is None and loader.key == reads.loader and loader.hot_lines:
            line = loader.hot_lines[0].frame
    if line:
        lines.append(f"At {line.quoted}")
    fixes = [storage.copy_to_local_disk(reads)]
    if not reads.is_one_file:
        fixes.append(_ONE_ARCHIVE)
    runner = wording.runner(evidence.cell, evidence.limits)
    yield Finding(
        "slow-storage",
        "note",
        f"{runner} spends {reads.share:.0%} of its time waiting for files on {reads.mount.folder}",
        tuple(lines),
        tuple(fixes),
        "On such a mount, each request for a file waits for a server or another program. "
        "A local disk is usually much faster.",
        loader=reads.loader,
        excerpt=line.excerpt if line else None,
    )


def _review(findings: list[Finding], evidence: Evidence, explain: Explain) -> list[Finding]:
    """Drop the slow-loader notes of a loader whose time goes to the mount."""
    explained = {each.loader for each in findings if each.code == "slow-storage"} - {None}
    return [each for each in findings if not (each.code == "slow-loader" and each.loader in explained)]


SLOW_STORAGE = Diagnosis(
    "slow-storage",
    priority=333,
    section="Host",
    manual="""A note: the time goes to opening, reading or listing files on a network or FUSE mount, such as
    Google Drive, NFS or a bucket. For a loader, that is half of the loading and a quarter of all the time.
    For the cell's own code, it is half of the time, over many files. Both are measured over the last 8 to
    30 s. The finding names the mount and the line, and gives the copy to a local disk. Imports, writes,
    copies and memory-mapped files do not count. Linux only.""",
    watch=_watch,
    review=_review,
    traits=Trait.SLOW,
)
