"""Decide whether a CUDA error has left the kernel unable to use the GPU, and whose process the error was in.

The CUDA context is a process's connection to the GPU. After some errors it is dead until the process
restarts.
"""

from __future__ import annotations

import re
from dataclasses import replace

from nbguard.diagnoses.core.failures import Failure
from nbguard.model.code import Error
from nbguard.model.evidence import Blame, Evidence
from nbguard.model.gpu import GpuState
from nbguard.model.ranks import Place
from nbguard.model.report import Finding, Fix
from nbguard.patterns.errors import CUDA, STICKY, says

AFTER_FORK = ("re-initialize CUDA in forked subprocess", "CUDA error: initialization error")
_LAUNCHERS = (
    "/torch/multiprocessing/spawn.py",
    "/torch/distributed/",
    "/accelerate/launchers.py",
    "/launchers/",
)
_BY_A_LAUNCHER = re.compile(
    r"ProcessRaisedException|ChildFailedError|[Pp]rocess \d+ terminated with|notebook_launcher"
)
RESTART = Fix(
    "Restart the kernel. Until then every CUDA call fails, and weights that are on the GPU cannot be saved",
    kind="restart",
)
_SET_BLOCKING = 'import os\n\nos.environ["CUDA_LAUNCH_BLOCKING"] = "1"  # slower, so take it out afterwards'
LAUNCH_BLOCKING = Fix(
    "To find the line that really fails, make this the first cell after the restart, "
    "before torch is imported",
    code=_SET_BLOCKING,
    cell=_SET_BLOCKING,
    action="experiment",
)


def is_dead(failure: Failure, gpu: GpuState, blame: Blame) -> bool:
    """Return whether this failure has ended the CUDA context.

    A device-side assert ends it whatever error reports that: cuBLAS often gets there first.
    """
    on_gpu = failure.logged or says(failure.text, CUDA)
    asserted = gpu.asserts or (blame.culprit and blame.culprit.certain)
    return bool(says(failure.text, STICKY) or (on_gpu and asserted))


def with_restart(finding: Finding, failure: Failure, evidence: Evidence) -> Finding:
    """Add a restart as the finding's second fix, if the failure has ended the kernel's own CUDA context."""
    if evidence.ending or failure.of_a_rank or (failure.worker is not None and not failure.logged):
        return finding  # the process whose context it was has gone
    if not is_dead(failure, evidence.gpu, evidence.blame):
        return finding
    restart = replace(RESTART, follows=True)
    return replace(finding, fixes=(*finding.fixes[:1], restart, *finding.fixes[1:]), restart=True)


def is_from_a_forked_rank(failure: Failure, place: Place | None, logged: tuple[Error, ...]) -> bool:
    """Return whether it is a forked rank that found CUDA in use, and not a loader's worker."""
    error = failure.error
    if error is None or failure.worker is not None or failure.printed or not says(failure.text, AFTER_FORK):
        return False
    if "_worker_loop" in failure.text or any(frame.function == "_worker_loop" for frame in error.frames):
        return False
    if any(frame.within(*_LAUNCHERS) for frame in error.frames):
        return True
    all_text = "\n".join([failure.text, *(each.text for each in logged)])
    if _BY_A_LAUNCHER.search(all_text):
        return True
    return place is not None and place.rank is not None
