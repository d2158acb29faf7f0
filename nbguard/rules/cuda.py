"""cuda-in-worker: a worker touches CUDA after fork, or sends CUDA tensors."""

from __future__ import annotations

import re
from collections.abc import Iterator

from nbguard.model.code import Frames, own_frame
from nbguard.model.evidence import Evidence, Loader
from nbguard.model.report import Finding, Fix
from nbguard.rules import wording
from nbguard.rules.failures import Failure
from nbguard.rules.sending import consequence, could_not_send

_CUDA = re.compile(r"\bCUDA (runtime |driver )?error|CUDA out of memory|_share_cuda_|cudaIpc", re.IGNORECASE)
_AFTER_FORK = re.compile(r"re-initialize CUDA in forked subprocess|CUDA error: initialization error")
_PINNED = re.compile(r"cannot pin 'torch\.cuda\.")
_MOVE = re.compile(r"\.cuda\([^()]*\)|\.to\([^()]*(\([^()]*\))?[^()]*\)|,\s*device\s*=\s*[\w.'\":]+")


def _move_to_loop(loader: Loader, lines: Frames) -> Fix:
    code = []
    for frame in lines[:3]:
        code += [f"# {frame.place}", f"# was: {frame.source}"]
        code += [changed, ""] if (changed := _MOVE.sub("", frame.source)) != frame.source else [""]
    code += [f"for x, y in {wording.loader_name(loader)}:", "    x, y = x.to(device), y.to(device)"]
    return Fix(f"Keep {loader.dataset} on the CPU: move .to(device) into the training loop", "\n".join(code))


def explain(failure: Failure, evidence: Evidence) -> Finding | None:
    loader, error, lost = failure.loader, failure.error, failure.lost
    if loader is None or error is None or not loader.num_workers:
        return None
    lines = tuple(frame for frame in loader.cuda_lines if frame.origin == "user")
    if lost and _CUDA.search(failure.text):
        title = f"{could_not_send(lost, 'GPU tensors in ')}, {consequence(failure)}"
        why = "Passing GPU tensors from one process to another is fragile, above all on Windows."
    elif (failure.worker is not None or failure.logged) and _AFTER_FORK.search(failure.text):
        title = f"{wording.who(failure.worker)} used the GPU, which a forked worker cannot do"
        why = "A forked worker is a copy of the kernel, and CUDA does not work in a copy."
        lines = (own,) if (own := own_frame(error.frames)) else lines
    elif _PINNED.search(failure.text):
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
        [_move_to_loop(loader, lines), wording.workers_zero(evidence, loader)],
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
                (_move_to_loop(loader, lines), wording.workers_zero(evidence, loader)),
                loader=loader.key,
            )
