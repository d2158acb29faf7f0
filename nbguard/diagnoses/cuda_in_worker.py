"""cuda-in-worker: a worker touches CUDA after fork, or sends CUDA tensors."""

from __future__ import annotations

import re
from collections.abc import Iterator

from nbguard.diagnoses.core import wording
from nbguard.diagnoses.core.cuda_context import AFTER_FORK, is_from_a_forked_rank
from nbguard.diagnoses.core.diagnosis import Diagnosis
from nbguard.diagnoses.core.failures import Failure
from nbguard.model.code import Frames, own_frame
from nbguard.model.evidence import Evidence, Loader
from nbguard.model.report import Finding, Fix
from nbguard.model.traits import Trait
from nbguard.patterns.errors import CUDA, says

_SHARING = *CUDA, "_share_cuda_", "cudaIpc"
_PINNED = ("cannot pin 'torch.cuda.",)
_NOT_SHARED = ("StorageSharing.cpp",)
_FRAGILE = "Passing GPU tensors from one process to another is fragile, above all on Windows."
# The part of a line that moves a tensor to the GPU: .cuda(), .to(...) or a device argument.
_MOVE = re.compile(r"\.cuda\([^()]*\)|\.to\([^()]*(\([^()]*\))?[^()]*\)|,\s*device\s*=\s*[\w.'\":]+")


def _move_to_loop(loader: Loader, lines: Frames) -> Fix:
    edits = [wording.edit(frame, _MOVE.sub("", frame.source)) for frame in lines[:3]]
    dataset = loader.dataset or "the dataset"
    return Fix(f"Keep {dataset} on the CPU: move .to(device) into the training loop", "\n\n".join(edits))


def explain(failure: Failure, evidence: Evidence) -> Finding | None:
    loader = failure.loader
    error = failure.error
    lost = failure.lost
    if loader is None or error is None or not loader.num_workers:
        return None
    if is_from_a_forked_rank(failure, evidence.distributed.place, evidence.logged):
        return None
    lines = tuple(frame for frame in loader.cuda_lines if frame.origin == "user")
    event = ""
    if lost and says(failure.text, _SHARING):
        event = wording.could_not_send(lost, "GPU tensors in ")
        title = f"{event}, {failure.consequence}"
        why = _FRAGILE
    elif says(failure.text, CUDA) and says(failure.text, _NOT_SHARED):
        title = "A GPU tensor could not be passed between a worker and the main process"
        why = _FRAGILE
    elif (failure.worker is not None or failure.logged) and says(failure.text, AFTER_FORK):
        title = f"{wording.who(failure.worker)} used the GPU, which a forked worker cannot do"
        why = "A forked worker is a copy of the kernel, and CUDA does not work in a copy."
        if own := own_frame(error.frames):
            lines = (own,)
    elif says(failure.text, _PINNED):
        title = "The workers send GPU tensors, which pin_memory=True cannot take"
        why = "Pinning prepares CPU tensors for the GPU, and these are there already."
    else:
        return None
    return failure.finding(
        "cuda-in-worker",
        title,
        f"{why} Workers should load on the CPU, and your loop should move each batch to the GPU.",
        [
            wording.headline(error),
            *(f"The dataset uses the GPU at {frame.quoted}" for frame in lines[:3]),
            *wording.sample_lines(loader, lost.samples if lost else ()),
        ],
        [_move_to_loop(loader, lines), wording.workers_zero(evidence.cell, loader)],
        event,
        at=lines[:1],
    )


def watch(evidence: Evidence) -> Iterator[Finding]:
    for loader in evidence.loaders:
        if loader.sends_cuda:
            lines = tuple(frame for frame in loader.cuda_lines if frame.origin == "user")
            yield Finding(
                "cuda-in-worker",
                "note",
                "The workers send GPU tensors. That works for now, but is a known cause of hangs",
                tuple(f"The dataset uses the GPU at {frame.quoted}" for frame in lines[:3]),
                (_move_to_loop(loader, lines), wording.workers_zero(evidence.cell, loader)),
                loader=loader.key,
                excerpt=wording.excerpt(lines[:1]),
            )


CUDA_IN_WORKER = Diagnosis(
    "cuda-in-worker",
    priority=120,
    section="Loader",
    manual="""A worker used CUDA after fork, or could not send GPU tensors. Move `.to(device)` from the
    dataset into the loop; the finding names the line. It is a note while sending them still works.""",
    phrases=(*_SHARING, *AFTER_FORK, *_PINNED),
    details=("mapping of buffer object failed",),
    explain=explain,
    watch=watch,
    traits=Trait.RECOVERABLE,
)
