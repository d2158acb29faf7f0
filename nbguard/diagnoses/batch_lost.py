"""batch-lost: a worker loaded a batch and could not send it."""

from __future__ import annotations

from nbguard.diagnoses.core import wording
from nbguard.diagnoses.core.diagnosis import Diagnosis
from nbguard.diagnoses.core.failures import Failure
from nbguard.model.evidence import Evidence
from nbguard.model.report import Finding, Fix
from nbguard.model.traits import Trait
from nbguard.patterns.errors import UNPICKLABLE, redefined_name


def explain(failure: Failure, evidence: Evidence) -> Finding | None:
    lost = failure.lost
    loader = failure.loader
    if lost is None or loader is None:
        return None
    part = "" if lost.part == "batch" else lost.part  # the whole of it is no clue
    if lost.error:
        lines = [wording.headline(lost.error)]
        if part:
            lines.append(f"The value that cannot be sent is {part}")
        own = [frame for frame in lost.error.frames if frame.origin == "user"]
        if own:
            lines.append(f"Raised at {own[-1].quoted}")
    else:
        lines = [
            "The worker has moved on from this batch, and the batch never arrived",
            "This worker is watched from outside, so its reason is in the output above or in the terminal",
        ]
    frames = lost.error.frames if lost.error else ()
    if loader.site and not wording.excerpt(frames):
        frames = (loader.site,)
        lines.append(f"The loop is at {loader.site.quoted}")
    method = wording.loading_method(loader)
    if lost.error and "requires_grad" in lost.error.message:
        fix = Fix(f"Call .detach() on the tensors that {method} or your collate_fn returns")
    elif lost.error and (dotted := redefined_name(lost.error.message)):
        name = dotted.rpartition(".")[2]
        fix = Fix(f"{name} was defined again after the data was made. Make the dataset and the loader again")
    elif lost.error and "could not unlink" in lost.error.message:
        fix = Fix(
            "Something else deletes files in /dev/shm. On a server, systemd does so when you log out: "
            "have its administrator set RemoveIPC=no, or run: loginctl enable-linger"
        )
    else:
        fix = Fix(
            f"Return only tensors, arrays and plain values from {method} and your collate_fn. Leave out "
            f"{part or 'open files, locks, generators and lambdas'}, or return its numbers, text or path"
        )
    return failure.finding(
        "batch-lost",
        f"{wording.could_not_send(lost)}, {failure.consequence}",
        "A worker is a helper process that loads batches and sends them to your loop. When it cannot pickle "
        "one, it drops that batch and continues, and nothing tells the loop.",
        lines + wording.sample_lines(loader, lost.samples),
        [fix, wording.workers_zero(evidence.cell, loader)],
        event=wording.could_not_send(lost),
        at=frames,
    )


BATCH_LOST = Diagnosis(
    "batch-lost",
    priority=220,
    section="Loader",
    manual="""A worker loaded a batch and could not send it, most often because it holds a lock, an open
    file, a generator or a tensor that requires a gradient. The worker drops it, and the loop waits for ever.
    Return only tensors, arrays and plain values. It is a warning until the loop reaches that batch.""",
    phrases=(*UNPICKLABLE, "obj = _ForkingPickler.dumps(obj)", "could not unlink the shared memory file"),
    infer=explain,
    traits=Trait.RECOVERABLE,
)
