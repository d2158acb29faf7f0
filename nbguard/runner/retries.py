"""Decide whether to try again. That goes by how far each attempt was seen to get."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from nbguard.checkpoint.storage.store import Store
from nbguard.model.report import Report

_RESUMES = re.compile(
    r"""^\s*(%%guarded_train|%nbguard\s+auto)\b[^#\n]*(--|\N{EN DASH}|\N{EM DASH})resume\b
    | ^[^#\n]*\bguard\((?:[^()]|\([^()]*\))*\bresume(_from)?\s*=(?!\s*(False|None)\b)""",
    re.MULTILINE | re.VERBOSE,
)
_DEATHS = ("worker-crashed", "worker-killed", "child-died", "out-of-memory")
_LASTING_HANGS = ("endless-loop", "child-wants-input", "stale-lock")  # a new kernel would meet them again


def is_a_passing_hang(report: Report) -> bool:
    """Whether --timeout has ended the cell, for a hang that need not come again."""
    if report.state != "stopped" or report.stop is None or report.stop.reason != "timeout":
        return False
    return not any(finding.stop and finding.code in _LASTING_HANGS for finding in report.findings)


def is_a_workers_death(report: Report) -> bool:
    """Whether the cell has ended because a worker's process did. That is a death, and no ordinary error."""
    if not report.findings or (report.stop and report.stop.why):
        return False
    cause = report.findings[0]
    if cause.code == "out-of-memory" and cause.worker is None:  # a MemoryError
        return False
    return cause.code in _DEATHS and cause.severity == "error" and not cause.repaired


def seems_to_resume(source: str) -> bool:
    """Whether a cell's text asks to resume. Only a hint rests on this."""
    return bool(_RESUMES.search(source))


@dataclass(frozen=True)
class Reach:
    """How far an attempt got."""

    cell: int
    step: int = 0  # of the latest checkpoint that this cell has written
    run: str = ""  # the one that has it
    has_resumed: bool = False

    def is_beyond(self, best: Reach) -> bool:
        if self.cell != best.cell:
            return self.cell > best.cell
        # A training that starts from the beginning each time keeps nothing of a lucky attempt.
        builds_on_it = self.has_resumed or self.run == best.run or not best.step
        return self.step > best.step and builds_on_it


def latest_checkpoint(roots: Iterable[Path], notebook: Path, since: float) -> tuple[int, str]:
    """Return the step and the run of the notebook's newest checkpoint, if it is from after that Unix time.

    The files are read, since a kernel can die before it has reported its last checkpoint.
    """
    runs = [run for root in roots for run in Store(root).list(str(notebook)).runs]
    newest = max(runs, key=lambda run: run.index.at, default=None)
    if newest is None or newest.index.at < since:
        return 0, ""
    return newest.step, newest.name


class Retries:
    def __init__(self, limit: int) -> None:
        self.made = 0
        self.in_vain = 0  # the latest retries in a row that got no further
        self._limit = limit
        self._best: Reach | None = None

    def allow_another(self, reach: Reach) -> bool:
        """Take note of an attempt that has died or hung, and return whether to make another."""
        if self._best is None or reach.is_beyond(self._best):
            self._best = reach
            self.in_vain = 0
        else:
            self.in_vain += 1
        if self.in_vain >= self._limit:
            return False
        self.made += 1
        return True
