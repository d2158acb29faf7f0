"""shared-memory-full: the workers have no room in /dev/shm for their batches."""

from __future__ import annotations

import math
import re

from nbguard.diagnoses.core import (
    kept_batches,
    wording,
)
from nbguard.diagnoses.core.diagnosis import Diagnosis
from nbguard.diagnoses.core.failures import Failure
from nbguard.diagnoses.core.limits import Advice, Limit, victim
from nbguard.model.evidence import Evidence, Host, Loader
from nbguard.model.process import Death
from nbguard.model.report import Finding, Fix
from nbguard.model.traits import Trait
from nbguard.model.units import size

# Words which show that shared memory is full, and has not failed for some other reason.
_NO_SHM = re.compile(r"No space left|\((28|0|11)\)|unable to write to file <[^>]*>$|insufficient shared")
_AMPLE_SHM = 8 * 2**30  # bytes; with so much, the container's setting is not the first suspect


def _fewer_waiting(cell: str, loader: Loader | None) -> list[Fix]:
    """Return the fixes that leave less in shared memory, without those that this loader has used up."""
    if loader and not loader.num_workers:
        return []
    fixes = []
    if not wording.has_setting(loader, "prefetch_factor", 1):
        fixes.append(wording.with_settings(loader, "Keep fewer batches waiting", prefetch_factor=1))
    if not wording.has_setting(loader, "batch_size", 1):
        fixes.append(wording.smaller_batches(loader))
    return fixes + wording.fewer_workers(cell, loader, "each keeps its own batches there")


def _shm(evidence: Evidence, loader: Loader | None) -> Advice:
    holders = evidence.host.holders
    lines = kept_batches.lines(holders)
    wanted_gib = 8
    if gauge := evidence.host.gauge("shm"):
        lines.append(f"/dev/shm holds {size(gauge.limit)} in all")
        wanted_gib = max(2, math.ceil(gauge.limit * 4 / 2**30))
    enlarge = Fix(
        "Give the container more shared memory when you start it, "
        f"with docker run --shm-size={wanted_gib}g. "
        "On Kubernetes, mount an emptyDir with medium: Memory at /dev/shm"
    )
    if holders:  # kept batches fill it however few are waiting
        fixes = [
            kept_batches.clone_fix(holders, evidence.cell),
            enlarge,
            wording.workers_zero(evidence.cell, loader),
        ]
    elif gauge and gauge.limit >= _AMPLE_SHM:
        fixes = [*_fewer_waiting(evidence.cell, loader), enlarge]
    else:
        fixes = [enlarge, *_fewer_waiting(evidence.cell, loader)]
    why = (
        "Workers hand batches over through shared memory (/dev/shm), and several batches wait there at a "
        "time. Docker allows only 64 MB of it unless told otherwise."
    )
    return Advice(why, lines, fixes, at=kept_batches.where_it_grows(holders))


_SHM_FULL = "Shared memory is full, so the workers cannot hand over their batches"
_SHM = Limit("shared-memory-full", _SHM_FULL, _shm, "shm", "Shared memory")


def _explain_shm(failure: Failure, evidence: Evidence) -> Finding | None:
    return _SHM.explain(failure, evidence) if _NO_SHM.search(failure.text) else None


def _shm_looks_full(host: Host, death: Death) -> bool:
    """Return whether shared memory is nearly full, or is small and the worker died as it wrote there."""
    shm = host.gauge("shm")
    if shm is None:
        return False
    if shm.used > 0.95 * shm.limit:
        return True
    was_writing = bool(death.frames) and death.frames[-1].within("/torch/storage.py", "/_utils/collate.py")
    return was_writing and shm.limit < 2**30


def _died_of_it(failure: Failure, evidence: Evidence) -> Finding | None:
    death = failure.death
    if death is None or death.signal != "SIGBUS" or failure.child or failure.member:
        return None
    # In a log, torch's own text names shared memory as the likely cause.
    if failure.logged or _shm_looks_full(evidence.host, death):
        proof = f"{victim(failure)} died of SIGBUS, as it does when it cannot write to it"
        return _SHM.explain(failure, evidence, proof)
    return None


SHARED_MEMORY_FULL = Diagnosis(
    "shared-memory-full",
    priority=30,
    section="Host",
    manual="""Batches wait in `/dev/shm`, and Docker allows 64 MB of it. Use `--shm-size`, less prefetch
    or fewer workers.""",
    phrases=(
        "unable to write to file <…torch_",
        "unable to resize file <…torch_",
        "unable to allocate shared memory",
        "insufficient shared memory (shm)",
    ),
    explain=_explain_shm,
    infer=_died_of_it,
    watch=_SHM.watch,
    traits=Trait.RECOVERABLE | Trait.SHORTAGE | Trait.HELD,
    lapsed="Shared memory rose for a while, and did not run out",
)
