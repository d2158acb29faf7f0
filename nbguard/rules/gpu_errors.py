"""CUDA's errors: gpu-unsupported, gpu-hardware, and, with no better cause, device-assert and cuda-fault."""

from __future__ import annotations

import re
from dataclasses import replace

from nbguard.model import signs
from nbguard.model.evidence import Evidence
from nbguard.model.gpu import Gpu
from nbguard.model.report import Finding, Fix
from nbguard.model.units import size
from nbguard.rules import context, gpu_state, wording
from nbguard.rules.failures import Failure

_UNSUPPORTED = re.compile(
    r"no kernel image is available|is not compatible with the current PyTorch installation"
    r"|PyTorch no longer supports this GPU"
)
_HARDWARE = re.compile(r"uncorrectable (?:ECC|NVLink) error|has fallen off the bus|GPU is lost")
_XID = re.compile(r"NVRM: Xid \(.{0,40}?\): (\d{1,4})")
_STATUS = re.compile(r"CU(?:DNN|BLAS|SOLVER|SPARSE)_STATUS_\w+")
_NOT_A_FAULT = re.compile(
    r"invalid device ordinal|no CUDA-capable device|driver version is insufficient|initialization error"
)


def explain_cause(failure: Failure, evidence: Evidence) -> Finding | None:
    """Causes that come before any reading of the data."""
    error, text = failure.error, failure.text
    if error is None or failure.printed:
        return None
    on_gpu = bool(signs.CUDA.search(text))
    xids = [int(xid) for xid in _XID.findall(text) if int(xid) in gpu_state.HARDWARE_XIDS]
    faults = gpu_state.hardware_faults(evidence.gpu) if on_gpu else []
    faults += map(gpu_state.xid_line, xids)
    # An Xid names no process. An error that states its own cause is not explained by another tenant's.
    own_cause = evidence.gpu.asserts or "device-side assert" in text or signs.GPU_MEMORY.search(text)
    if (faults and not (own_cause or _UNSUPPORTED.search(text))) or _HARDWARE.search(text):
        lines = [*faults, wording.headline(error)]
        found = failure.finding(
            "gpu-hardware",
            "The GPU itself has failed",
            gpu_state.HARDWARE_WHY,
            lines,
            gpu_state.HARDWARE_FIXES,
        )
        return (
            found if evidence.ending else replace(found, fixes=(*found.fixes, context.RESTART), restart=True)
        )
    if _UNSUPPORTED.search(text):
        return failure.finding(
            "gpu-unsupported",
            "This build of torch has no code for your GPU",
            "Each build of torch, and of an extension, is compiled for a list of GPU generations. Yours "
            "is newer or older than those.",
            [wording.headline(error), *(f"GPU {gpu.index} is {gpu.name}" for gpu in evidence.gpu.devices)],
            [
                Fix(
                    "Install a build that lists your GPU, with the command from pytorch.org, and restart "
                    "the kernel",
                    "import torch; print(torch.cuda.get_device_capability(), torch.cuda.get_arch_list())",
                )
            ],
        )
    return _dead_already(failure, evidence) if on_gpu and evidence.gpu.died_earlier else None


def _dead_already(failure: Failure, evidence: Evidence) -> Finding:
    earlier = evidence.gpu.died_earlier
    finding = failure.finding(
        "device-assert" if "device-side assert" in earlier else "cuda-fault",
        "This cell failed only because an earlier error left the GPU context dead",
        "Nothing may be wrong with this cell. After some CUDA errors, every later GPU call repeats "
        "the error.",
        [f"The earlier error: {earlier}"],
        [context.RESTART, Fix("Then run the cell that failed first under the guard", "%%guarded_train")],
    )
    return replace(finding, restart=True)


def explain_rest(failure: Failure, evidence: Evidence) -> Finding | None:
    error, text = failure.error, failure.text
    if error is None or failure.printed or failure.lost:
        return None
    sticky, status = signs.STICKY.search(text), _STATUS.search(text)
    if not (signs.CUDA.search(text) or (failure.logged and evidence.gpu.asserts)) or _NOT_A_FAULT.search(
        text
    ):
        return None
    experiments = [] if evidence.gpu.launch_blocking else [context.LAUNCH_BLOCKING]
    experiments.append(Fix("Run the same batches on the CPU, where such errors are exact"))
    line = wording.whereabouts(error.frames)[:1] if evidence.gpu.launch_blocking else []
    if "device-side assert" in text or evidence.gpu.asserts:
        finding = failure.finding(
            "device-assert",
            "A check inside a GPU kernel failed",
            "The usual causes are an index or a label out of range, or NaN. A GPU reports this late, so "
            "the traceback may point at an innocent line.",
            [
                *(evidence.gpu.asserts or ["The check's own text was not seen; it goes to the terminal"]),
                *_searched(evidence),
                wording.headline(error),
                *line,
            ],
            experiments,
        )
    else:
        what = (
            sticky[0] if sticky else status[0] if status else wording.headline(error).rpartition("error: ")[2]
        )
        if "timed out" in what:
            experiments.insert(
                0, Fix("Use smaller batches: a GPU that drives a screen ends any kernel that runs for 2 s")
            )
        unsure = (
            [] if sticky or evidence.ending else [Fix("If the next CUDA call fails too, restart the kernel")]
        )
        finding = failure.finding(
            "cuda-fault",
            f"The GPU stopped with an error that names no cause: {what}",
            "A GPU reports errors late, so the traceback may point at an innocent line. The evidence "
            "below narrows it down.",
            [wording.headline(error), *line, *_ruled_in_and_out(evidence, failure)],
            [
                *experiments,
                Fix(
                    "If only a large model fails, halve the batch size, or cap the power with nvidia-smi -pl"
                ),
                *unsure,
            ],
        )
    return context.with_restart(finding, failure, evidence)


def _searched(evidence: Evidence) -> list[str]:
    culprit = evidence.culprit
    if culprit and culprit.doubt:
        return [f"The samples were not all examined: {culprit.doubt}"]
    return [f"No bad id or label was found in the last {culprit.examined} samples"] if culprit else []


def _ruled_in_and_out(evidence: Evidence, failure: Failure) -> list[str]:
    state = evidence.gpu
    lines = [line for gpu in state.devices if not gpu.assumed for line in _readings(gpu)] + gpu_state.silence(
        state
    )
    lines += [gpu_state.xid_line(int(xid)) for error in evidence.logged for xid in _XID.findall(error.text)]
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


def _readings(gpu: Gpu) -> list[str]:
    """The last reading is up to a second old, so a short peak would not show."""
    found: list[tuple[bool, str]] = []
    if gpu.memory_used is not None and gpu.memory_total:
        found.append(
            (
                gpu.memory_used > 0.9 * gpu.memory_total,
                f"memory, at {size(gpu.memory_used)} of {size(gpu.memory_total)}",
            )
        )
    if gpu.temperature is not None:
        found.append(
            (
                gpu.temperature >= 88 or any("heat" in t for t in gpu.throttles),
                f"heat, at {gpu.temperature} °C",
            )
        )
    if gpu.power and gpu.power_limit:
        strained = gpu.power > 0.95 * gpu.power_limit or "power brake" in gpu.throttles
        found.append((strained, f"power, at {gpu.power:.0f} of {gpu.power_limit:.0f} W"))
    lines = [f"{'Possible' if suspect else 'Unlikely'} on GPU {gpu.index}: {what}" for suspect, what in found]
    return lines + [gpu_state.xid_line(xid) for xid in gpu.xids]
