"""windows-commit-limit: Windows has no virtual memory left to set aside."""

from __future__ import annotations

from nbguard.diagnoses.core import (
    kept_batches,
    wording,
)
from nbguard.diagnoses.core.diagnosis import Diagnosis
from nbguard.diagnoses.core.failures import Failure
from nbguard.diagnoses.core.limits import Advice, Limit, victim
from nbguard.model.evidence import Evidence, Loader
from nbguard.model.report import Finding, Fix
from nbguard.model.traits import Trait


def _commit(evidence: Evidence, loader: Loader | None) -> Advice:
    holders = evidence.host.holders
    fixes = []
    if holders:
        fixes.append(kept_batches.clone_fix(holders, evidence.cell))
    fixes += wording.fewer_workers(evidence.cell, loader, "each loads torch again")
    summary = "Shut down other kernels, or enlarge the paging file (Advanced, Virtual memory)"
    fixes.append(Fix(summary, "!SystemPropertiesPerformance"))
    why = (
        "Windows sets aside RAM and paging file for everything a process might use. Each worker loads its "
        "own copy of torch, which can take gigabytes of that allowance even when RAM looks free."
    )
    return Advice(why, kept_batches.lines(holders), fixes, at=kept_batches.where_it_grows(holders))


_COMMIT = Limit("windows-commit-limit", "Windows has run out of virtual memory (error 1455)", _commit)


def _died_of_it(failure: Failure, evidence: Evidence) -> Finding | None:
    death = failure.death
    if death is None or death.signal != "STATUS_COMMITMENT_LIMIT":
        return None
    return _COMMIT.explain(failure, evidence, f"{victim(failure)} ended with {death.signal}")


WINDOWS_COMMIT_LIMIT = Diagnosis(
    "windows-commit-limit",
    priority=40,
    section="Host",
    manual="""Windows error 1455. Each worker loads torch again, and Windows sets memory aside for all of
    it. Use fewer workers, or enlarge the paging file.""",
    # Windows translates the text, so only the number is dependable.
    phrases=("WinError 1455]", "error code: <1455>", "os error 1455", "paging file is too small"),
    explain=_COMMIT.explain,
    infer=_died_of_it,
    traits=Trait.RECOVERABLE | Trait.SHORTAGE | Trait.HELD,
)
