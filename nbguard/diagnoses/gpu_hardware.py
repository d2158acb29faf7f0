"""gpu-hardware and gpu-unsupported: the GPU has failed, or this build of torch has no code for it.

An Xid is a numbered error report from the NVIDIA driver.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from nbguard.diagnoses.core import cuda_context, wording
from nbguard.diagnoses.core.diagnosis import Diagnosis
from nbguard.diagnoses.core.failures import Failure
from nbguard.diagnoses.core.gpu_wording import HARDWARE_XIDS, WEAR_XIDS, XID, name_of, xid_line
from nbguard.model.evidence import Evidence
from nbguard.model.gpu import GpuState
from nbguard.model.report import Finding, Fix
from nbguard.model.units import counted
from nbguard.patterns.errors import CUDA, GPU_OUT_OF_MEMORY, says

_UNSUPPORTED = (
    "no kernel image is available",
    "is not compatible with the current PyTorch installation",
    "PyTorch no longer supports this GPU",
)
_HARDWARE = ("uncorrectable ECC error", "uncorrectable NVLink error", "has fallen off the bus", "GPU is lost")
_FIXES = (
    Fix(
        "Your code is not the cause. Reboot the machine, or ask for another node, and go on from a checkpoint"
    ),
    Fix(
        "If it comes back, check the card's power and cooling, and show its administrator this output",
        "!nvidia-smi -q",
    ),
)
_WHY = "The GPU, or its driver, reports a fault of its own. Results computed since then may be wrong."


def hardware_faults(state: GpuState, assumed: bool = False) -> list[str]:
    """Return a line for each fault of the GPUs that the kernel is known to use.

    With `assumed`, do so instead for the GPUs that it only may be using.
    """
    lines = []
    for gpu in state.devices:
        if gpu.assumed != assumed:
            continue
        if gpu.lost:
            lines.append(f"{name_of(gpu)} no longer answers: {gpu.lost}")
        lines += [f"{name_of(gpu)} reports {xid_line(xid)}" for xid in gpu.xids if xid in HARDWARE_XIDS]
        if gpu.ecc_errors:
            lines.append(
                f"{name_of(gpu)} had {counted(gpu.ecc_errors, 'uncorrected ECC error')} during this run"
            )
    return lines


def watch(evidence: Evidence) -> Iterator[Finding]:
    state = evidence.gpu
    worn = []
    for gpu in state.devices:
        worn += [f"{name_of(gpu)} reports {xid_line(xid)}" for xid in gpu.xids if xid in WEAR_XIDS]
    if faults := hardware_faults(state):
        yield Finding("gpu-hardware", "warning", faults[0], tuple(faults[1:]), _FIXES, _WHY)
    elif strangers := hardware_faults(state, assumed=True):
        fix = Fix("This run may be on another GPU, and unharmed. Tell the machine's administrator")
        yield Finding("gpu-hardware", "note", strangers[0], (), (fix,))
    elif worn:
        fix = Fix("The run is unharmed. Tell the machine's administrator")
        yield Finding("gpu-hardware", "note", worn[0], (), (fix,))


def _hardware(failure: Failure, evidence: Evidence) -> Finding | None:
    error = failure.error
    text = failure.text
    if error is None or failure.printed:
        return None
    faults = hardware_faults(evidence.gpu) if says(text, CUDA) else []
    faults += [xid_line(int(xid)) for xid in XID.findall(text) if int(xid) in HARDWARE_XIDS]
    # An Xid names no process. An error that states its own cause is not explained by another tenant's.
    own_cause = evidence.gpu.asserts or says(text, ("device-side assert", *GPU_OUT_OF_MEMORY, *_UNSUPPORTED))
    if not ((faults and not own_cause) or says(text, _HARDWARE)):
        return None
    lines = [*faults, wording.headline(error)]
    finding = failure.finding("gpu-hardware", "The GPU itself has failed", _WHY, lines, _FIXES)
    if evidence.ending:  # the kernel has died, so there is nothing to restart
        return finding
    return replace(finding, fixes=(*_FIXES, replace(cuda_context.RESTART, follows=True)), restart=True)


def _unsupported(failure: Failure, evidence: Evidence) -> Finding | None:
    if failure.error is None or failure.printed:
        return None
    summary = "Install a build that lists your GPU, with the command from pytorch.org, and restart the kernel"
    summary += ". This code shows your GPU's generation, and those that this build has"
    return failure.finding(
        "gpu-unsupported",
        "This build of torch has no code for your GPU",
        "Each build of torch, and of an extension, is compiled for a list of GPU generations. Yours is newer "
        "or older than those.",
        [
            wording.headline(failure.error),
            *(f"GPU {gpu.index} is {gpu.name}" for gpu in evidence.gpu.devices),
        ],
        [Fix(summary, "import torch; print(torch.cuda.get_device_capability(), torch.cuda.get_arch_list())")],
    )


GPU_HARDWARE = Diagnosis(
    "gpu-hardware",
    priority=10,
    section="GPU",
    manual="""A lost device, a new uncorrected ECC error, or Xid 48, 64, 74, 79, 94, 95, 119 or 120. Xid
    63 and 92 are wear, and a note. Xid 13, 31, 43 and 45 point to a program, and never raise this.""",
    phrases=(*_HARDWARE, "NVRM: Xid"),
    infer=_hardware,
    watch=watch,
)


GPU_UNSUPPORTED = Diagnosis(
    "gpu-unsupported",
    priority=80,
    section="GPU",
    manual="""This build of torch has no code for the card. Install one whose `torch.cuda.get_arch_list()`
    has it.""",
    phrases=_UNSUPPORTED,
    explain=_unsupported,
)
