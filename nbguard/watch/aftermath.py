"""Evidence that is gathered only once an error has ended the cell."""

from __future__ import annotations

import os
from dataclasses import replace
from types import FrameType
from typing import Any

from nbguard.culprit import last_batch, search
from nbguard.loader.track import Track
from nbguard.loader.variables import variables
from nbguard.model import signs
from nbguard.model.evidence import Evidence
from nbguard.watch import current, gpu_memory


def examine(
    evidence: Evidence,
    error: Exception,
    tracks: list[Track],
    namespace: dict[str, Any],
    frames: list[FrameType],
) -> Evidence:
    if evidence.error is None or evidence.error.worker is not None:
        return evidence
    text, gpu = evidence.error.full_text, evidence.gpu
    if signs.CUDA.search(text):
        gpu = replace(
            gpu,
            died_earlier=current.context_killed_by,
            launch_blocking=os.getenv("CUDA_LAUNCH_BLOCKING") == "1",
        )
        current.note_error(error)
    if signs.GPU_MEMORY.search(text):
        holders = gpu_memory.find_holders(variables(namespace, frames))
        kept = gpu_memory.kept_by(error, variables(namespace, []))
        return replace(evidence, gpu=replace(gpu, holders=holders, kept_by_traceback=kept))
    if gpu.died_earlier:
        return replace(evidence, gpu=gpu)
    recent = sorted((track for track in tracks if track.delivered), key=lambda track: -track.last_seen)
    late = bool(signs.CUDA.search(text))
    kind = signs.data_fault("\n".join([*(gpu.asserts if late else ()), text]))
    culprit = None
    if (kind or "device-side assert" in text or search.may_be_an_index(text)) and not any(
        t.error for t in tracks
    ):
        culprit = search.find(kind, error, late, recent[:2], list(variables(namespace, frames)), frames)
    short = last_batch.examine(recent[0], lambda: variables(namespace, frames)) if recent else None
    return replace(evidence, gpu=gpu, culprit=culprit, last_batch=short)
