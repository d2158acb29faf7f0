"""Evidence to findings. Every rule is a pure function; time arrives as numbers in the evidence."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from nbguard.model.evidence import Evidence
from nbguard.model.report import Finding
from nbguard.rules import (
    cuda,
    data,
    deaths,
    gpu_errors,
    gpu_memory,
    gpu_state,
    handles,
    kernel,
    last_batch,
    libraries,
    limits,
    logged,
    ranks,
    sending,
    stalls,
    startup,
)
from nbguard.rules.failures import Failure, root_failures

# Causes come before the symptoms that they can produce.
CODES = (
    "gpu-hardware",
    "too-many-open-files",
    "shared-memory-full",
    "windows-commit-limit",
    "out-of-memory",
    "duplicate-openmp",
    "cuda-library-missing",
    "gpu-unsupported",
    "missing-main-guard",
    "cell-definition",
    "unpicklable-dataset",
    "cuda-in-worker",
    "index-out-of-range",
    "label-out-of-range",
    "bce-out-of-range",
    "short-last-batch",
    "gpu-out-of-memory",
    "device-assert",
    "cuda-fault",
    "worker-crashed",
    "worker-killed",
    "batch-lost",
    "worker-stuck",
    "gpu-stuck",
    "rank-stuck",
    "kernel-crashed",
    "rank-crashed",
    "kernel-killed",
    "kernel-frozen",
    "cell-stuck",
    "shared-handle",
    "gpu-throttled",
    "slow-loader",
)

# For something that has gone wrong, the first of these that recognises it explains it.
EXPLAINERS: tuple[Callable[[Failure, Evidence], Finding | None], ...] = (
    limits.explain,
    libraries.explain,
    startup.explain,
    cuda.explain,
    gpu_errors.explain_cause,
    data.explain,
    last_batch.explain,
    gpu_memory.explain,
    gpu_errors.explain_rest,
    deaths.explain,
    sending.explain,
    logged.explain,
)

# These look for trouble that has raised nothing.
WATCHERS: tuple[Callable[[Evidence], Iterable[Finding]], ...] = (
    stalls.watch,
    handles.watch,
    limits.watch,
    cuda.watch,
    startup.watch,
    gpu_state.watch,
    gpu_memory.watch,
)


def rank(finding: Finding) -> tuple[int, int]:
    """Of the notes, one that tells of a recovery comes first."""
    tier = ("error", "warning", "note").index(finding.severity) + (not (finding.alarm or finding.repaired))
    return tier, CODES.index(finding.code)


def diagnose(evidence: Evidence) -> tuple[Finding, ...]:
    """At most one finding for each code, the root cause first."""
    if evidence.ending:
        return (kernel.post_mortem(evidence.ending, evidence, EXPLAINERS),)
    if evidence.freeze:
        return (kernel.frozen(evidence.freeze, evidence),)
    explained = root_failures(evidence, EXPLAINERS, rank)
    explained += ranks.diagnose(evidence, EXPLAINERS)
    failed = {finding.loader for finding in explained if finding.severity == "error"}
    watched = [
        finding
        for watch in WATCHERS
        for finding in watch(evidence)
        if not (failed and finding.code in stalls.CODES and finding.loader in {None, *failed})
    ]
    if any(finding.code == "rank-stuck" and finding.alarm for finding in explained):
        watched = [finding for finding in watched if finding.code != "cell-stuck"]
    findings: dict[str, Finding] = {}
    for finding in sorted([*explained, *watched], key=lambda finding: (rank(finding), not finding.stop)):
        findings.setdefault(finding.code, finding)
    return tuple(findings.values())
