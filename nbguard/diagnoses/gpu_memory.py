"""gpu-out-of-memory: the GPU's memory has run out, or soon will."""

from __future__ import annotations

import re
from collections.abc import Iterator

from nbguard.diagnoses.core import gathered_outputs, wording
from nbguard.diagnoses.core.diagnosis import Diagnosis
from nbguard.diagnoses.core.failures import Failure
from nbguard.model.code import Frames
from nbguard.model.evidence import Evidence, Loader
from nbguard.model.gpu import Gpu, GpuHolder, GpuState, GpuUser
from nbguard.model.report import Finding, Fix
from nbguard.model.units import size
from nbguard.patterns import errors, trends

_NUMBERS = Fix(
    "Keep numbers from each step, with loss.item(), not tensors: a loss keeps all that was used to compute it"
)
_NO_GRAD = Fix("Evaluate without gradients, in a block that begins: with torch.no_grad()")
_SMALLER_MODEL = Fix(
    "The weights themselves do not fit. Delete any model that you no longer need, or load this one in "
    "bfloat16, or choose a smaller one"
)
_SMALLER_STEP = Fix(
    "A batch has only one sample already. Use smaller inputs, torch.autocast or gradient checkpointing"
)
_ONLY_IN_TRAINING = ("/torch/autograd/graph.py", "/torch/autograd/__init__.py", "/torch/optim/")


def _other_users(gpu: Gpu) -> list[GpuUser]:
    """Return the other programs that hold memory on this GPU.

    If none of the driver's pids is known to be ours, any may be ours under the host's number. Then only
    those count that are known to be another notebook's.
    """
    if not any(user.ours for user in gpu.users):
        return [user for user in gpu.users if user.memory and user.notebook]
    return [user for user in gpu.users if user.memory and not user.ours]


def _is_crowded(gpu: Gpu) -> bool:
    """Return whether other programs hold more than a fifth of its memory."""
    held_by_others = sum(user.memory or 0 for user in _other_users(gpu))
    return held_by_others > (gpu.memory_total or 0) / 5


def _who_holds(state: GpuState) -> list[str]:
    lines = []
    for gpu in state.devices:
        if gpu.memory_used is not None and gpu.memory_total:
            ours = "" if gpu.memory_ours is None else f", {size(gpu.memory_ours)} of it by this kernel"
            lines.append(
                f"GPU {gpu.index} has {size(gpu.memory_used)} of {size(gpu.memory_total)} in use{ours}"
            )
        for user in _other_users(gpu)[:3]:
            who = f"process {user.pid} ({user.name})" if user.name else f"process {user.pid}"
            owner = f"Your notebook {user.notebook}" if user.notebook else "Another program"
            lines.append(f"{owner}, {who}, holds {size(user.memory or 0)}")
        if gpu.memory_ours is None and gpu.unknown:
            lines.append(gpu.unknown)
    for holder in state.holders:
        line = f"{holder.path} holds {size(holder.size)}"
        if holder.graph:
            line += ", and the graph behind each tensor"
        lines.append(line)
    if kept := state.kept_by_traceback:
        lines.append(f"The stored traceback of this error holds at least {size(kept)}")
    return lines


def _end_the_others(state: GpuState) -> list[Fix]:
    """Return a fix that ends the programs which crowd the GPU, if any do."""
    others = [user for gpu in state.devices if _is_crowded(gpu) for user in _other_users(gpu)]
    if not others:
        return []
    largest = max(others, key=lambda user: user.memory or 0)
    if largest.notebook:
        summary = f"Save what you need in {largest.notebook}, and then shut its kernel down, "
        return [Fix(summary + "from the list of running kernels. Closing its tab frees nothing")]
    return [Fix("Shut down the other kernels or programs that hold this GPU", "!nvidia-smi")]


def _holds_gathered_outputs(holder: GpuHolder) -> bool:
    name, _, function = holder.path.removesuffix("()").partition(" in ")
    return gathered_outputs.are_in(name, function)


def _was_loading_weights(frames: Frames) -> bool:
    for frame in frames:
        if frame.within("/torch/nn/modules/module.py") and frame.function == "_apply":
            return True
        if frame.within("/torch/serialization.py") or frame.function == "from_pretrained":
            return True
    return False


def _use_less(frames: Frames, state: GpuState, loader: Loader | None) -> list[Fix]:
    """Return the ways to need less memory that can help at this place in the code."""
    gathers = [gathered_outputs.KEEP_LESS, gathered_outputs.MOVE_OFF_THE_GPU]
    if gathered_outputs.were_being_joined(frames):
        return gathers
    if _was_loading_weights(frames):
        return [_SMALLER_MODEL]
    fixes = []
    if state.holders and _holds_gathered_outputs(state.holders[0]):
        fixes += gathers
    keeps_graphs = any(holder.graph for holder in state.holders)
    if keeps_graphs:
        fixes.append(_NUMBERS)
    if wording.has_setting(loader, "batch_size", 1):
        fixes.append(_SMALLER_STEP)
    else:
        fixes.append(wording.smaller_batches(loader))
    if not any(frame.within(*_ONLY_IN_TRAINING) for frame in frames):
        fixes.append(_NO_GRAD)
    is_first_step = loader is not None and loader.delivered == 1
    if not (keeps_graphs or is_first_step):
        fixes.append(_NUMBERS)
    return fixes


def explain(failure: Failure, evidence: Evidence) -> Finding | None:
    state = evidence.gpu
    if failure.error is None or failure.printed or state.died_earlier:
        return None
    frames = failure.error.frames
    in_this_kernel = bool(evidence.cell) and not (evidence.ending or failure.in_another_program)
    fixes = [*_end_the_others(state), *_use_less(frames, state, failure.loader)]
    if "MPS backend" in failure.text:
        fixes.append(Fix("Close other programs: Apple's GPU shares its memory with them"))
    if in_this_kernel:
        summary = "Free GPU memory before you try again: IPython keeps the failed step's tensors, for %debug"
        fixes.append(Fix(summary, "%nbguard free", action="free-gpu"))

    title = "The GPU ran out of memory"
    if wanted := re.search(r"Tried to allocate ([\d.]+ \w+)", failure.text):
        title += f" when torch asked for {wanted[1]} more"
    why = "This is the GPU's own memory."
    if in_this_kernel:
        why += " The kernel needs no restart, and its variables are intact."
    headline = wording.headline(failure.error)
    without_advice = headline.partition(" If reserved")[0].partition(" Use PYTORCH_MPS")[0]
    lines = [*_who_holds(state), without_advice]
    if gathered_outputs.KEEP_LESS in fixes:
        lines.insert(0, gathered_outputs.LINE)
    if failure.child:
        lines.append(f"That ended {failure.child.command}")
    return failure.finding("gpu-out-of-memory", title, why, lines, fixes, at=frames)


def watch(evidence: Evidence) -> Iterator[Finding]:
    gauge = evidence.host.gauge("gpu")
    if gauge is None or not evidence.loaders:
        return
    if forecast := trends.forecast(gauge, evidence.loaders[0]):
        title, trend = trends.forecast_lines("GPU memory", gauge, forecast)
        why = "Tensors from earlier steps are being kept."
        yield Finding(
            "gpu-out-of-memory",
            "warning",
            title,
            (trend, *_who_holds(evidence.gpu)),
            (_NUMBERS,),
            why,
            forecast=True,
        )


GPU_OUT_OF_MEMORY = Diagnosis(
    "gpu-out-of-memory",
    priority=170,
    section="GPU",
    manual="""The finding says which variables, programs and other notebooks hold the memory. *Free GPU
    memory*, or `%nbguard free`, drops what the error's traceback keeps. It is a warning when tensors pile up
    on one GPU.""",
    phrases=errors.GPU_OUT_OF_MEMORY,
    details=("Tried to allocate",),
    explain=explain,
    watch=watch,
)
