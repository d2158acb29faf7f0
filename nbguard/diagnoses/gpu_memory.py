"""gpu-out-of-memory."""

from __future__ import annotations

import re
from collections.abc import Iterator

from nbguard.diagnoses.core import wording
from nbguard.diagnoses.core.diagnosis import Diagnosis
from nbguard.diagnoses.core.failures import Failure
from nbguard.model.evidence import Evidence
from nbguard.model.gpu import Gpu
from nbguard.model.report import Finding, Fix
from nbguard.model.units import size
from nbguard.patterns import errors, trends

_WHY = "This is the GPU's own memory. The kernel needs no restart, and its variables are intact."
_NUMBERS = Fix(
    "Keep numbers from each step, with loss.item(), not tensors: a loss keeps all that was used to compute it"
)
_NO_GRAD = Fix("Evaluate without gradients, under `with torch.no_grad():`")


def _others(gpu: Gpu) -> list[tuple[int, str]]:
    """Without a match for our own pid, an unmatched one may be ours under the host's number."""
    known = any(user.ours for user in gpu.users)
    return [
        (user.memory, f"process {user.pid}" + (f" ({user.name})" if user.name else ""))
        for user in gpu.users
        if known and user.memory and not user.ours
    ]


def _who_holds(evidence: Evidence) -> list[str]:
    lines = []
    for gpu in evidence.gpu.devices:
        if gpu.memory_used is not None and gpu.memory_total:
            ours = "" if gpu.memory_ours is None else f", {size(gpu.memory_ours)} of it by this kernel"
            lines.append(
                f"GPU {gpu.index} has {size(gpu.memory_used)} of {size(gpu.memory_total)} in use{ours}"
            )
        lines += [f"Another program, {who}, holds {size(amount)}" for amount, who in _others(gpu)[:3]]
        lines += [gpu.unknown] if gpu.memory_ours is None and gpu.unknown else []
    for holder in evidence.gpu.holders:
        line = f"{holder.path} holds {size(holder.size)}"
        if holder.graph:
            line += ", and the graph behind each tensor"
        lines.append(line)
    if kept := evidence.gpu.kept_by_traceback:
        lines.append(f"The stored traceback of this error holds at least {size(kept)}")
    return lines


def explain(failure: Failure, evidence: Evidence) -> Finding | None:
    if failure.error is None or failure.printed or evidence.gpu.died_earlier:
        return None
    wanted = re.search(r"Tried to allocate ([\d.]+ \w+)", failure.text)
    crowded = any(
        sum(n for n, _ in _others(gpu)) > (gpu.memory_total or 0) / 5 for gpu in evidence.gpu.devices
    )
    fixes = []
    if crowded:
        fixes.append(Fix("Shut down the other kernels or programs that hold this GPU", "!nvidia-smi"))
    smaller = [wording.smaller_batches(failure.loader), _NO_GRAD]
    fixes += (
        [_NUMBERS, *smaller] if any(each.graph for each in evidence.gpu.holders) else [*smaller, _NUMBERS]
    )
    if "MPS backend" in failure.text:
        fixes.append(Fix("Close other programs: Apple's GPU shares its memory with them"))
    if evidence.cell and not evidence.ending:
        summary = "Free GPU memory before you try again: IPython keeps the failed step's tensors, for %debug"
        fixes.append(Fix(summary, "%nbguard free", action="free-gpu"))
    return failure.finding(
        "gpu-out-of-memory",
        "The GPU ran out of memory" + (f" when torch asked for {wanted[1]} more" if wanted else ""),
        _WHY.partition(" The kernel")[0] if evidence.ending or failure.logged else _WHY,
        [
            *_who_holds(evidence),
            wording.headline(failure.error).partition(" If reserved")[0].partition(" Use PYTORCH_MPS")[0],
        ],
        fixes,
    )


def watch(evidence: Evidence) -> Iterator[Finding]:
    gauge = evidence.host.gauge("gpu")
    if gauge and (forecast := trends.forecast(gauge, evidence.loaders[0] if evidence.loaders else None)):
        title, trend = trends.forecast_lines("GPU memory", gauge, forecast)
        why = "Tensors from earlier steps are being kept."
        yield Finding(
            "gpu-out-of-memory",
            "warning",
            title,
            (trend, *_who_holds(evidence)),
            (_NUMBERS,),
            why,
            forecast=True,
        )


GPU_OUT_OF_MEMORY = Diagnosis(
    "gpu-out-of-memory",
    priority=170,
    section="GPU",
    manual="""The finding says which variables and which other programs hold the memory. *Free GPU
    memory*, or `%nbguard free`, drops what the error's traceback keeps. It is a warning when tensors pile up
    on one GPU.""",
    phrases=errors.GPU_OUT_OF_MEMORY,
    details=("Tried to allocate",),
    explain=explain,
    watch=watch,
)
