"""batch-lost: a worker loaded a batch and could not send it."""

from __future__ import annotations

from nbguard.model.evidence import Evidence, LostBatch
from nbguard.model.report import Finding, Fix
from nbguard.rules import wording
from nbguard.rules.failures import Failure


def consequence(failure: Failure) -> str:
    if failure.logged:
        return "so the loop waits for ever"
    if failure.severity == "error" and not failure.hopeless:
        return "so the loader timed out"
    if failure.hopeless:
        return "so this loop would wait for ever"
    return "so the loop will never get it"


def could_not_send(lost: LostBatch, what: str = "") -> str:
    worker = wording.who(lost.worker)
    return f"{worker} could not send {what}{'a batch' if lost.batch is None else f'batch {lost.batch}'}"


def explain(failure: Failure, evidence: Evidence) -> Finding | None:
    lost, loader = failure.lost, failure.loader
    if lost is None or loader is None:
        return None
    part = "" if lost.part == "batch" else lost.part  # the whole of it is no clue
    if lost.error:
        lines = [wording.headline(lost.error)]
        lines += [f"The value that cannot be sent is {part}"] if part else []
        own = [frame for frame in lost.error.frames if frame.origin == "user"]
        lines += [f"Raised at {own[-1].quoted}"] if own else []
    else:
        lines = [
            "The worker has moved on from this batch, and the batch never arrived",
            "This worker is watched from outside, so its reason is in the output above or in the terminal",
        ]
    method = wording.loading_method(loader)
    if lost.error and "requires_grad" in lost.error.message:
        fix = Fix(f"Call .detach() on the tensors that {method} or your collate_fn returns")
    else:
        fix = Fix(
            f"Return only tensors, arrays and plain values from {method} and your collate_fn. Leave out "
            f"{part or 'open files, locks, generators and lambdas'}, or return its numbers, text or path"
        )
    return failure.finding(
        "batch-lost",
        f"{could_not_send(lost)}, {consequence(failure)}",
        "A worker is a helper process that loads batches and sends them to your loop. When it cannot pack "
        "one up, it drops that batch and carries on, and nothing tells the loop.",
        lines + wording.sample_lines(loader, lost.samples),
        [fix, wording.workers_zero(evidence, loader)],
    )
