"""Tell whether this is a SLURM job, and when to take a checkpoint before the job's time ends."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping

_END = "SLURM_JOB_END_TIME"  # Unix time
# Seconds before the end. The first copy leaves time for a slow step, and the last one loses the least.
_LEADS_S = (120.0, 30.0, 5.0)
_TIMES_A_COPY = 2  # is added to each


def is_a_job(variables: Mapping[str, str] = os.environ) -> bool:
    return any(variables.get(name) for name in ("SLURM_JOB_ID", "SLURM_JOBID", _END))


class JobEnd:
    def __init__(self, now: float, variables: Mapping[str, str] = os.environ) -> None:
        """`now` is Unix time. An end that is malformed or past is ignored."""
        try:
            self._end = float(variables.get(_END, ""))
        except ValueError:
            self._end = 0.0
        self._leads: list[float] = []
        if now < self._end < math.inf:
            self._leads = [lead for lead in _LEADS_S if now < self._end - lead] or [_LEADS_S[-1]]

    def wants_a_copy(self, now: float, copy_takes: float) -> bool:
        """Return True, once, at each of the last few moments at which a copy can still be finished."""
        spare = self._end - now - _TIMES_A_COPY * copy_takes
        count = len(self._leads)
        self._leads = [lead for lead in self._leads if lead < spare]
        return len(self._leads) < count and now < self._end
