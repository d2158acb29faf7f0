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
_LAUNCHERS = (
    "/torch/multiprocessing/spawn.py",
    "/torch/distributed/",
    "/accelerate/launchers.py",
    "/launchers/",
)
_BY_A_LAUNCHER = re.compile(
    r"ProcessRaisedException|ChildFailedError|[Pp]rocess \d+ terminated with|notebook_launcher"
)
_PINNED = re.compile(r"cannot pin 'torch\.cuda\.")
_MOVE = re.compile(r"\.cuda\([^()]*\)|\.to\([^()]*(\([^()]*\))?[^()]*\)|,\s*device\s*=\s*[\w.'\":]+")


def _move_to_loop(loader: Loader, lines: Frames) -> Fix:
    edits = [wording.edit(frame, _MOVE.sub("", frame.source)) for frame in lines[:3]]
    return Fix(
        f"Keep {loader.dataset} on the CPU: move .to(device) into the training loop", "\n\n".join(edits)
    )


def _in_a_forked_rank(failure: Failure, evidence: Evidence) -> bool:
    error = failure.error
    if error is None or failure.worker is not None or failure.printed or not _AFTER_FORK.search(failure.text):
        return False
    if "_worker_loop" in failure.text or any(frame.function == "_worker_loop" for frame in error.frames):
        return False
    story = "\n".join([failure.text, *(each.text for each in evidence.logged)])
    launched = any(frame.within(*_LAUNCHERS) for frame in error.frames) or _BY_A_LAUNCHER.search(story)
    return bool(launched or (evidence.place and evidence.place.rank is not None))


def _forked_rank(failure: Failure) -> Finding:
    lines = [line for line in failure.text.splitlines() if _AFTER_FORK.search(line)]
    return failure.finding(
        "rank-crashed",
        "A forked rank could not use the GPU, because the kernel had used CUDA before the launch",
        "A forked rank is a copy of the kernel, and CUDA does not work in a copy.",
        [lines[0].strip().partition(". To use")[0][:300]],
        [
            Fix(
                "Start a fresh kernel, and keep every use of CUDA inside the function that the ranks run: "
                "even torch.cuda.is_available() before the launch is too much"
            ),
            Fix("Or put the training in a .py file, and start it with torchrun"),
        ],
    )


def explain(failure: Failure, evidence: Evidence) -> Finding | None:
    loader, error, lost = failure.loader, failure.error, failure.lost
    if _in_a_forked_rank(failure, evidence):
        return _forked_rank(failure)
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
