"""The reports that the gallery draws: healthy runs, and then one for each finding."""

from __future__ import annotations

from dataclasses import replace

from nbguard.diagnoses.core import status
from nbguard.diagnoses.core.engine import diagnose
from nbguard.model.checkpoint import Checkpoint
from nbguard.model.evidence import Evidence
from nbguard.model.gpu import GpuState
from nbguard.model.progress import Count, TimeLeft
from nbguard.model.report import Report, State
from tools.gallery.failures import GPU, scenes
from tools.gallery.program import LOADER, OTHER_CELL, PROGRESS, RUN, WORKERS, with_loader

_ENDED_AT = 1_750_000_000.0


def _report(state: State, evidence: Evidence) -> Report:
    findings = diagnose(evidence)
    has_ended = state not in ("running", "frozen")
    loaders = status.loader_statuses(evidence.loaders, None, findings)
    if has_ended:
        loaders = tuple(replace(loader, workers=()) for loader in loaders)
    return Report(
        findings=findings,
        state=state,
        elapsed=evidence.elapsed,
        loaders=loaders,
        progress=evidence.training.progress,
        ranks=status.rank_statuses(evidence.distributed),
        gpus=evidence.gpu.devices,
        checkpoint=evidence.training.checkpoint,
        error=status.exception_words(evidence.error) if evidence.error else "",
        ended_at=_ENDED_AT if has_ended else 0,
    )


def healthy() -> dict[str, Report]:
    progress = replace(PROGRESS, left=TimeLeft(7800, "about 2 h 10 min left"))
    training = replace(_report("running", RUN), progress=progress)
    evaluation = replace(
        progress,
        counts=progress.counts[:1],
        evaluation=Count("batch", 41, 157),
        evaluation_left=TimeLeft(25, "about 25 s left"),
    )
    idle = replace(LOADER, workers=tuple(replace(worker, phase="idle") for worker in WORKERS))
    on_a_gpu = _report("running", replace(with_loader(idle), gpu=GpuState((GPU,))))
    done = replace(PROGRESS, counts=(Count("epoch", 40, 40), Count("step", 782, 782)))
    where = "No batch for 14 s. The cell is computing at Cell In[6], line 5: total += image.mean()"
    return {
        "training": training,
        "evaluating": replace(training, progress=evaluation),
        "with-checkpoints": replace(on_a_gpu, progress=progress, checkpoint=Checkpoint(at=1, age=21)),
        "silent": replace(_report("running", OTHER_CELL), where=where),
        "finished": replace(_report("finished", RUN), progress=done, elapsed=8040),
    }


def of_findings() -> dict[str, Report]:
    """Return a report for each finding, by its code."""
    return {code: _report(state, evidence) for code, state, evidence in scenes()}
