"""device-assert and cuda-fault: the CUDA errors for which no other diagnosis has found a better cause."""

from __future__ import annotations

import re
from dataclasses import replace

from nbguard.diagnoses.core import cuda_context, wording
from nbguard.diagnoses.core.diagnosis import Diagnosis
from nbguard.diagnoses.core.failures import Failure
from nbguard.diagnoses.core.gpu_wording import XID, silence, xid_line
from nbguard.model.code import Error, Frames
from nbguard.model.culprit import Culprit
from nbguard.model.evidence import Evidence
from nbguard.model.gpu import Gpu, GpuState
from nbguard.model.report import Finding, Fix
from nbguard.model.traits import Trait
from nbguard.model.units import size
from nbguard.patterns.errors import CUDA, STICKY, says

_STATUS = re.compile(r"CU(?:DNN|BLAS|SOLVER|SPARSE)_STATUS_\w+")
_NOT_A_FAULT = re.compile(
    r"invalid device ordinal|no CUDA-capable device|driver version is insufficient|initialization error"
)
_LATE = "A GPU reports errors late, so the traceback may point at the wrong line."
_SMALLER_BATCHES = Fix(
    "Use smaller batches: a GPU that also runs a screen stops any operation that runs for 2 s"
)
_DROP_LAST = Fix(
    "The last batch is smaller than the rest. Give the DataLoader drop_last=True: "
    "if the error disappears, that was the cause"
)


def _dead_already(failure: Failure, earlier: str) -> Finding:
    """Explain an error that only repeats the `earlier` one, which ended the CUDA context."""
    finding = failure.finding(
        "device-assert" if "device-side assert" in earlier else "cuda-fault",
        "This cell failed only because an earlier error broke CUDA in this kernel",
        "Nothing may be wrong with this cell. After some CUDA errors, "
        "every later GPU call repeats the error.",
        [f"The earlier error: {earlier}"],
        [
            cuda_context.RESTART,
            Fix("Then run the cell that failed first under the guard", "%%guarded_train", follows=True),
        ],
    )
    return replace(finding, restart=True)


def _explain(failure: Failure, evidence: Evidence) -> Finding | None:
    error = failure.error
    gpu = evidence.gpu
    if error is None or failure.printed or failure.lost:
        return None
    if gpu.died_earlier:
        return _dead_already(failure, gpu.died_earlier)
    from_cuda = says(failure.text, CUDA) or (failure.logged and gpu.asserts)
    if not from_cuda or _NOT_A_FAULT.search(failure.text):
        return None
    if "device-side assert" in failure.text or gpu.asserts:
        return _device_assert(failure, error, gpu, evidence.blame.culprit)
    return _fault(failure, error, evidence)


def _true_frames(error: Error, gpu: GpuState) -> Frames:
    """Return the error's stack if it points at the right line, which needs CUDA_LAUNCH_BLOCKING."""
    return error.frames if gpu.launch_blocking else ()


def _error_lines(error: Error, gpu: GpuState) -> list[str]:
    return [wording.headline(error), *wording.whereabouts(_true_frames(error, gpu))[:1]]


def _ways_to_locate(gpu: GpuState) -> list[Fix]:
    on_the_cpu = Fix("Run the same batches on the CPU, where such errors are exact")
    if gpu.launch_blocking:
        return [on_the_cpu]
    return [cuda_context.LAUNCH_BLOCKING, on_the_cpu]


def _device_assert(failure: Failure, error: Error, gpu: GpuState, culprit: Culprit | None) -> Finding:
    lines = list(gpu.asserts) or ["The check's own text was not seen; it goes to the terminal"]
    if culprit and culprit.doubt:
        lines.append(f"The samples were not all examined: {culprit.doubt}")
    elif culprit:
        lines.append(f"No bad id or label was found in the last {culprit.examined} samples")
    lines += _error_lines(error, gpu)
    title = "A check inside a GPU kernel failed"
    why = f"The usual causes are an index or a label out of range, or NaN. {_LATE}"
    return failure.finding(
        "device-assert", title, why, lines, _ways_to_locate(gpu), at=_true_frames(error, gpu)
    )


def _fault(failure: Failure, error: Error, evidence: Evidence) -> Finding:
    sticky = says(failure.text, STICKY)
    if sticky:
        what = sticky
    elif status := _STATUS.search(failure.text):
        what = status[0]
    else:
        what = wording.headline(error).rpartition("error: ")[2]

    lines = _error_lines(error, evidence.gpu)
    fixes = []
    if "timed out" in what:
        fixes.append(_SMALLER_BATCHES)
    if error.progress:
        batch, total = error.progress
        if total - batch <= 1:
            lines.append(
                f"The log had reached batch {batch:,} of {total:,}, "
                "so the error came on the last batch of an epoch"
            )
            fixes.append(_DROP_LAST)
    lines += _ruled_in_and_out(evidence, failure)
    fixes += _ways_to_locate(evidence.gpu)
    if not _is_at_ease(evidence.gpu):
        fixes.append(
            Fix("If only a large model fails, halve the batch size, or cap the power with nvidia-smi -pl")
        )
    if not (sticky or evidence.ending or failure.in_another_program):
        fixes.append(Fix("If the next CUDA call fails too, restart the kernel"))
    title = f"The GPU stopped with an error that names no cause: {what}"
    why = f"{_LATE} The evidence narrows it down."
    return failure.finding("cuda-fault", title, why, lines, fixes, at=_true_frames(error, evidence.gpu))


def _ruled_in_and_out(evidence: Evidence, failure: Failure) -> list[str]:
    """Return a line for each usual cause of a fault, which says whether it is possible here."""
    state = evidence.gpu
    lines = [line for gpu in state.devices if not gpu.assumed for line in _readings(gpu)]
    lines += silence(state)
    lines += [xid_line(int(xid)) for error in evidence.logged for xid in XID.findall(error.text)]
    if all(gpu.assumed for gpu in state.devices):
        lines.append("Unknown: the GPU's memory, heat and power at the time")
    if not (failure.logged or evidence.ending):
        lines.append("Ruled out: an earlier device-side assert. None was printed")
        loader = failure.loader
        if loader and loader.total and 0 < loader.batch < loader.total:
            lines.append(
                f"Ruled out: a short last batch. It came at batch {loader.batch:,} of {loader.total:,}"
            )
    return lines


def _is_at_ease(state: GpuState) -> bool:
    """Return whether memory, heat and power were all read, and none of them was near its limit."""
    strains = [_strains(gpu) for gpu in state.devices if not gpu.assumed]
    return bool(strains) and all(len(each) == 3 and not any(near for near, _ in each) for each in strains)


def _strains(gpu: Gpu) -> list[tuple[bool, str]]:
    """Return whether each of memory, heat and power was near its limit, with its reading in words.

    The last reading is up to a second old, so a short peak would not show.
    """
    found = []
    if gpu.memory_used is not None and gpu.memory_total:
        full = gpu.memory_used > 0.9 * gpu.memory_total
        found.append((full, f"memory, at {size(gpu.memory_used)} of {size(gpu.memory_total)}"))
    if gpu.temperature is not None:
        hot = gpu.temperature >= 88 or any("heat" in each for each in gpu.throttles)
        found.append((hot, f"heat, at {gpu.temperature} °C"))
    if gpu.power and gpu.power_limit:
        strained = gpu.power > 0.95 * gpu.power_limit or "power brake" in gpu.throttles
        found.append((strained, f"power, at {gpu.power:.0f} of {gpu.power_limit:.0f} W"))
    return found


def _readings(gpu: Gpu) -> list[str]:
    """Return lines that say whether memory, heat or power could be the cause."""
    lines = [
        f"{'Possible' if near else 'Unlikely'} on GPU {gpu.index}: {what}" for near, what in _strains(gpu)
    ]
    return lines + [xid_line(xid) for xid in gpu.xids]


DEVICE_ASSERT = Diagnosis(
    "device-assert",
    priority=180,
    section="GPU",
    manual="""A check in a GPU kernel failed, its text is unknown or missing, and no bad sample was found.""",
    phrases=("] Assertion `", *CUDA),
    explain=_explain,
    traits=Trait.NEEDS_RESTART,
)


CUDA_FAULT = Diagnosis(
    "cuda-fault",
    priority=190,
    section="GPU",
    manual="""An illegal access, a launch failure or timeout, or a cuDNN or cuBLAS status. The finding
    lists what memory, heat, power, Xid events and the batch rule in or out. Next, set
    `CUDA_LAUNCH_BLOCKING=1` before importing torch.""",
    phrases=CUDA,
    details=STICKY,
    explain=_explain,
    traits=Trait.NEEDS_RESTART,
)
