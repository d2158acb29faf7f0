"""What every CUDA finding says about the state that the error leaves the kernel in."""

from __future__ import annotations

from dataclasses import replace

from nbguard.model import signs
from nbguard.model.evidence import Evidence
from nbguard.model.report import Finding, Fix
from nbguard.rules.failures import Failure

RESTART = Fix(
    "Restart the kernel. Until then every CUDA call fails, and weights that are on the GPU cannot be saved"
)
LAUNCH_BLOCKING = Fix(
    "To get the true line, make this the first cell after the restart, before torch is imported",
    code := 'import os\n\nos.environ["CUDA_LAUNCH_BLOCKING"] = "1"  # slower, so take it out afterwards',
    code,
    "experiment",
)


def is_dead(failure: Failure, evidence: Evidence) -> bool:
    """An assert kills the context whatever error reports it: cuBLAS often gets there first."""
    on_gpu = failure.logged or signs.CUDA.search(failure.text)
    asserted = evidence.gpu.asserts or (evidence.culprit and evidence.culprit.certain)
    return bool(signs.STICKY.search(failure.text) or (on_gpu and asserted))


def with_restart(finding: Finding, failure: Failure, evidence: Evidence) -> Finding:
    if evidence.ending or failure.of_a_rank or (failure.worker is not None and not failure.logged):
        return finding  # the process whose context it was has gone
    if not is_dead(failure, evidence):
        return finding
    return replace(finding, fixes=(*finding.fixes[:1], RESTART, *finding.fixes[1:]), restart=True)
