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
from nbguard.watch import current, gpu_memory, interrupts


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
    late = bool(signs.CUDA.search(text))
    if signs.GPU_MEMORY.search(text):
        holders = gpu_memory.find_holders(variables(namespace, frames))
        gpu = replace(gpu, holders=holders, kept_by_traceback=gpu_memory.kept_by(error, variables(namespace)))
    if gpu.died_earlier:
        return replace(evidence, gpu=gpu)
    recent = sorted((track for track in tracks if track.delivered), key=lambda track: -track.last_seen)
    asserts, culprit = gpu.asserts if late else (), None
    # A GPU's error surfaces at the next CUDA call, which may be inside the loader.
    in_loader = any(track.error and track.error.text == evidence.error.text for track in tracks)
    if search.is_worthwhile(text, asserts) and (late or not in_loader):
        known = list(variables(namespace, frames))
        culprit = search.find(error, asserts if late else None, recent[:2], known, frames, interrupts.is_owed)
    short = last_batch.examine(recent[0], lambda: variables(namespace, frames)) if recent else None
    return replace(evidence, gpu=gpu, culprit=culprit, last_batch=short)
