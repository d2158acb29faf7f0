"""Failures that a live guard knows from facts, and a pasted log only from their words."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from nbguard.model.evidence import Evidence
from nbguard.model.report import Finding, Fix, Severity
from nbguard.rules import collectives, deaths, gpu_state, handles, last_batch, limits, wording
from nbguard.rules.failures import Failure

_GUARD = Fix("Run it again in a guarded cell, which names the line and the sample", "%%guarded_train")


@dataclass(frozen=True)
class _Sign:
    pattern: str
    code: str
    title: str
    explanation: str
    fixes: tuple[Fix, ...] = ()
    severity: Severity = "error"


_SIGNS = (
    _Sign(
        r"Out of memory: Killed process|oom[-_]kill|OOMKilled|std::bad_alloc",
        "out-of-memory",
        "Memory ran out",
        "This is the computer's main memory (RAM), not the GPU's.",
        tuple(limits.ADVICE["out-of-memory"][1](Evidence(), None)[2]),
    ),
    _Sign(
        last_batch.ONE_VALUE.pattern,
        "short-last-batch",
        "BatchNorm got a batch of one sample, which is most often the last of an epoch",
        last_batch.WHY,
        (last_batch.drop(None), Fix("Or keep every sample, with a batch size that leaves at least 2 over")),
    ),
    _Sign(
        r"DataLoader timed out after \d",
        "worker-stuck",
        "A worker delivered nothing within the loader's timeout",
        "It was stuck or slow, or it dropped its batch. The log does not say which.",
    ),
    _Sign(
        r"Bad CRC-32|while decompressing data|Bad magic number for file header|wrong B-tree signature"
        r"|inflate\(\) failed|database disk image is malformed",
        "shared-handle",
        "A worker read garbage from a file, which workers that share one open file do",
        "If the file reads well with num_workers=0, that is the cause. If not, the file is damaged.",
        (handles.OPEN_PER_WORKER,),
        "warning",
    ),
    _Sign(
        r"Watchdog caught collective operation timeout|Timed out waiting \d+ms for (?:recv|send) operation",
        "rank-stuck",
        "A rank waited in a collective that another rank never joined",
        collectives.SAME_CALLS,
        (collectives.SAME_BATCHES,),
    ),
    _Sign(
        r"[Pp]rocess ?\d+ ?terminated with|ChildFailedError",
        "rank-crashed",
        "One of the training processes died",
        "The other ranks' errors only echo that.",
        (Fix("Read the first error that any rank printed"),),
    ),
    _Sign(
        r"(?:HW|SW) (?:Thermal|Power Brake) Slowdown ?: Active",
        "gpu-throttled",
        "The GPU is being slowed down by heat or a power brake",
        "The results are still right, but the training takes longer.",
        (gpu_state.COOLING,),
        "warning",
    ),
    _Sign(
        r"Segmentation fault|Fatal Python error: (?:Aborted|Bus error|Illegal)|terminate called"
        r"|\(core dumped\)"
        r"|Windows fatal exception: (?:access violation|stack overflow)|322122(?:5477|5725|6505|6356)"
        r"|-107374(?:1819|1571|0791|0940)",
        "kernel-crashed",
        "The process crashed in native code",
        "Native code (C, C++ or CUDA) ended the whole process, so Python had no chance to raise an error.",
        (Fix("Update or reinstall the library that was running", "%pip check"),),
    ),
    _Sign(
        r"^(?:.*: line \d+: +\d+ )?Killed\b|restarting kernel \(\d",
        "kernel-killed",
        "The process died, and the log does not show why",
        "A lack of memory is a common cause, but this text does not prove it.",
        (
            Fix("Look for the system's own account", "!dmesg | grep -i 'killed process'"),
            deaths.FIND_THE_SENDER,
        ),
    ),
)


def explain(failure: Failure, evidence: Evidence) -> Finding | None:
    if not failure.logged or failure.error is None:
        return None
    for sign in _SIGNS:
        if sign.code == "shared-handle" and failure.worker is None:
            continue
        if re.search(sign.pattern, failure.error.message):
            lines = [wording.headline(failure.error), *wording.whereabouts(failure.error.frames)[:1]]
            finding = failure.finding(sign.code, sign.title, sign.explanation, lines, [*sign.fixes, _GUARD])
            return replace(finding, severity=sign.severity)
    return None
