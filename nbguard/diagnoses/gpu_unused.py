"""gpu-unused: the cell trains on the CPU, while a GPU is idle."""

from __future__ import annotations

from collections.abc import Iterator

from nbguard.diagnoses.core.diagnosis import Diagnosis
from nbguard.model.evidence import Evidence
from nbguard.model.report import Finding, Fix
from nbguard.model.traits import Trait
from nbguard.model.units import counted, duration, size
from nbguard.model.usage import CpuTraining, IdleGpu

_MATTERS_AFTER_S = 60.0
_WAITS_FOR_DATA = 0.5  # of the loop's time. Then a faster model would gain little
_INSTALL = "with the command from https://pytorch.org/get-started/locally/, and restart the kernel"


def _watch(evidence: Evidence) -> Iterator[Finding]:
    gpu = evidence.usage.idle_gpu
    training = evidence.usage.cpu_training
    if gpu is None or training is None or min(gpu.seconds, training.seconds) < _MATTERS_AFTER_S:
        return
    waited = sum(loader.wait_share * loader.active_for for loader in evidence.loaders)
    if waited > _WAITS_FOR_DATA * training.seconds:
        return
    cause, fixes = _cause_and_fixes(training, gpu)
    yield Finding(
        "gpu-unused",
        "note",
        f"The training runs on the CPU while a GPU is idle: {cause}",
        (
            f"GPU {gpu.index} ({gpu.name}) has been idle for {duration(gpu.seconds)}, "
            f"and has {size(gpu.free)} free",
            f"{counted(training.steps, 'step')} on the CPU in {duration(training.seconds)}",
        ),
        fixes,
        "Most models train much faster on a GPU. A very small one may not.",
    )


def _cause_and_fixes(training: CpuTraining, gpu: IdleGpu) -> tuple[str, tuple[Fix, ...]]:
    device = f"cuda:{gpu.position}" if gpu.position else "cuda"
    move = Fix(
        f'Call {training.model or "model"}.to("{device}") before you make the optimizer. '
        f'In the loop, move each batch too, as in x = x.to("{device}")'
    )
    if not training.torch_cuda:
        install = Fix(f"Uninstall torch, install a CUDA build {_INSTALL}")
        return f"torch {training.torch_version} is a CPU build", (install, move)
    if _driver_is_too_old(training, gpu):
        cause = f"torch needs CUDA {training.torch_cuda}, and the driver supports only CUDA {gpu.driver_cuda}"
        install = Fix(f"Update the NVIDIA driver, or install a torch for CUDA {gpu.driver_cuda} {_INSTALL}")
        return cause, (install, move)
    cause = f"{training.model or 'the model'} was not moved to the GPU"
    if training.cuda_started:
        return cause, (move,)
    check = f'If your code does that already, torch.zeros(1, device="{device}") shows why CUDA fails'
    return cause, (Fix(f"{move.summary}. {check}"),)


def _driver_is_too_old(training: CpuTraining, gpu: IdleGpu) -> bool:
    major = training.torch_cuda.partition(".")[0]
    if training.cuda_started or gpu.driver_cuda is None or not major.isdecimal():
        return False
    return gpu.driver_cuda < int(major)


GPU_UNUSED = Diagnosis(
    "gpu-unused",
    priority=381,
    section="GPU",
    manual="""A note: the cell has trained on the CPU for a minute, while an NVIDIA GPU was idle and had most
    of its memory free. It says whether torch is a CPU build, the driver is too old for torch, or the model
    was not moved. It is not given when the loop mostly waits for data, or for a GPU that
    `CUDA_VISIBLE_DEVICES` hides.""",
    watch=_watch,
    traits=Trait.SLOW,
)
