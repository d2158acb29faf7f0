"""too-many-open-files: a process has as many files open as it may."""

from __future__ import annotations

from nbguard.diagnoses.core import (
    kept_batches,
    wording,
)
from nbguard.diagnoses.core.diagnosis import Diagnosis
from nbguard.diagnoses.core.failures import Failure
from nbguard.diagnoses.core.limits import Advice, Limit
from nbguard.model.evidence import Evidence, Loader
from nbguard.model.report import Finding, Fix
from nbguard.model.traits import Trait


def _descriptors(evidence: Evidence, loader: Loader | None) -> Advice:
    host = evidence.host
    lines = []
    if gauge := host.gauge("descriptors"):
        lines.append(f"{gauge.scope.capitalize()} has {gauge.used:,} open, of {gauge.limit:,} allowed")
    if not host.holders and (host.open_files or loader is None or not loader.num_workers):
        return Advice(
            "A process may keep only so many files open. Something opens files and does not close them.",
            lines + [f"Still open: {path}" for path in host.open_files],
            [Fix("Close each file when you have read it: open it in a with statement")],
        )
    return Advice(
        "Each tensor that a worker sends counts as an open file for as long as you keep it, even after "
        ".numpy(). Raising the limit only delays the failure.",
        kept_batches.lines(host.holders) + lines,
        [kept_batches.clone_fix(host.holders, evidence.cell), wording.workers_zero(evidence.cell, loader)],
        at=kept_batches.where_it_grows(host.holders),
    )


_FILES = Limit("too-many-open-files", "Too many files are open", _descriptors, "descriptors", "Open files")


def _failed_to_receive(failure: Failure, evidence: Evidence) -> Finding | None:
    """Explain an error in receiving a tensor while almost no file descriptor is free.

    At the limit, that can also fail with a bare EOFError or a failed assertion.
    """
    gauge = evidence.host.gauge("descriptors")
    frames = failure.error.frames if failure.error else ()
    receiving = any(frame.function == "rebuild_storage_fd" for frame in frames)
    if receiving and gauge and gauge.limit - gauge.used < 4:
        return _FILES.explain(failure, evidence)
    return None


TOO_MANY_OPEN_FILES = Diagnosis(
    "too-many-open-files",
    priority=20,
    section="Host",
    manual="""Each tensor from a worker counts as an open file while you keep it, even after `.numpy()`.
    The finding names the variable. Keep `tensor.clone()`. Raising the limit only delays the failure.""",
    phrases=("Too many open files", "[Errno 23]", "[Errno 24]", "received 0 items of ancdata"),
    explain=_FILES.explain,
    infer=_failed_to_receive,
    watch=_FILES.watch,
    traits=Trait.RECOVERABLE | Trait.HELD,
    lapsed="Open files rose for a while, and did not run out",
)
