"""Findings, and the report that a notebook stores."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from nbguard.model import codec
from nbguard.model.cell_change import CellChange
from nbguard.model.checkpoint import Checkpoint
from nbguard.model.code import Excerpt
from nbguard.model.gpu import Gpu
from nbguard.model.progress import Progress

SCHEMA = 1
MIME = "application/vnd.nbguard.report+json"

Severity = Literal["error", "warning", "note"]
Action = Literal["", "workers-zero", "save", "free-gpu", "experiment"]
FixKind = Literal["", "leave-out", "spawn", "restart"]
State = Literal[
    "running",
    "finished",
    "failed",
    "stopped",
    "interrupted",
    "frozen",
    "died",
    "ended",
    "inspected",
    "explained",
]
StopReason = Literal[
    "max-time", "not-finite", "terminated", "timeout", "cannot-finish", "cannot-recover", "request"
]
Health = Literal["busy", "idle", "stuck", "dead", "ended"]


@dataclass(frozen=True)
class Fix:
    """One thing that the user can do about a finding."""

    summary: str
    code: str = ""  # it runs as pasted into a cell. A pattern to adapt belongs in the summary
    cell: str = ""  # a whole cell with the fix applied, ready to insert
    action: Action = ""  # the panel has a button for it
    kind: FixKind = ""  # marks the fixes that are dropped or moved up in some cases
    follows: bool = False  # it must be done as well as the first fix, and is no alternative to it
    change: CellChange | None = None  # how `cell` differs from the guarded cell, if it is made from that


@dataclass(frozen=True)
class Finding:
    """One problem as the user sees it: what happened, the evidence, and what to do."""

    code: str
    severity: Severity
    title: str
    evidence: tuple[str, ...]
    fixes: tuple[Fix, ...]
    explanation: str = ""
    samples: tuple[int, ...] = ()
    loader: int | None = None  # the loader's key
    worker: int | None = None
    stop: Literal["", "cannot-finish", "timeout", "cannot-recover"] = ""  # why the cell should end
    repaired: bool = False  # nbguard has recovered from it, and its evidence lists what was done
    restart: bool = False  # the kernel's CUDA context is dead
    forecast: bool = False  # it tells of what will happen if nothing changes
    event: str = ""  # what happened, where the title goes on to say what follows from it
    retrying: bool = False  # its workers have been replaced, and no batch has come since
    excerpt: Excerpt | None = None  # the user's own line
    # The rank that it is about, if its title names one that is not the guarded process.
    rank: int | None = None

    @property
    def alarm(self) -> bool:
        """Whether this is an error or a warning, and not just a note."""
        return self.severity != "note"


@dataclass(frozen=True)
class Headline:
    """A finding in one line."""

    code: str
    title: str


@dataclass(frozen=True)
class Stop:
    """Why nbguard has stopped the cell. It has no words where a finding says why."""

    reason: StopReason
    why: str = ""
    advice: str = ""  # how to go on


@dataclass(frozen=True)
class WorkerStatus:
    id: int
    pid: int
    health: Health
    cpu_percent: float = 0
    rss: int = 0
    delivered: int | None = None
    sample: int | None = None


@dataclass(frozen=True)
class LoaderStatus:
    key: int
    name: str
    dataset: str
    epoch: int = 0
    batch: int = 0
    total: int | None = None
    rate: float = 0
    wait_share: float = 0
    start_method: str = ""
    workers: tuple[WorkerStatus, ...] = ()


@dataclass(frozen=True)
class RankStatus:
    name: str
    pid: int
    doing: str
    loaders: tuple[LoaderStatus, ...] = ()
    progress: Progress | None = None


@dataclass(frozen=True)
class Report:
    """All that the card shows of one guarded cell."""

    findings: tuple[Finding, ...] = ()  # the root cause is first
    state: State = "running"
    elapsed: float = 0
    loaders: tuple[LoaderStatus, ...] = ()  # the one used last is first
    notices: tuple[str, ...] = ()  # about nbguard itself, such as a probe that is off
    noise: int = 0  # harmless stderr messages that were folded away
    environment: str = ""
    ranks: tuple[RankStatus, ...] = ()
    gpus: tuple[Gpu, ...] = ()
    gpu_note: str = ""  # why there are no GPUs, or why their figures are old
    rank: int | None = None  # the guarded process's own rank, if it is one of several
    where: str = ""  # the line that the cell is at, once it has been silent for a while
    error: str = ""  # the exception that ended the cell
    checkpoint: Checkpoint | None = None
    # The cell ended early and `%nbguard save` has something to save, but no finding offers it.
    can_save: bool = False
    memory: tuple[int, ...] = ()  # bytes in use and their limit, once that matters
    run: str = ""  # names this guard in its kernel's flight record
    rerun: bool = False  # a button has run the cell again, without workers
    rerun_of: Headline | None = None  # the finding that this rerun's card has replaced
    kernel: str = ""  # the session id in the kernel's messages, which a restart changes. Empty with no user
    cell_id: str = ""
    retold: bool = False  # the card is in another cell than the one that it tells of
    cuda_is_dead: bool = False  # an error in this cell or an earlier one has ended the CUDA context
    progress: Progress | None = None
    ended_at: float = 0  # Unix time at which the cell ended or the kernel died, if that is known
    printed: tuple[str, ...] = ()  # the cell's last lines, for a page that has missed them
    stop: Stop | None = None
    rank_0_alerts: bool = False  # the alarm is about a job whose rank 0 sends alerts from another node

    @property
    def alarms(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.alarm)

    @property
    def retrying(self) -> bool:
        return any(finding.retrying for finding in self.findings)

    @property
    def trains(self) -> bool:
        has_checkpoints = self.checkpoint is not None and bool(self.checkpoint.at or self.checkpoint.notes)
        takes_steps = self.progress is not None and self.progress.steps > 1
        return bool(self.loaders or self.ranks or has_checkpoints or takes_steps)

    @property
    def gist(self) -> object:
        """A value that changes when there is news, and stays equal when only the figures have moved on."""
        checkpoint = (self.checkpoint.notes, bool(self.checkpoint.at)) if self.checkpoint else None
        return (
            self.state,
            self.notices,
            self.trains,
            bool(self.where),
            checkpoint,
            [(finding.code, finding.severity, finding.retrying) for finding in self.findings],
        )

    def to_json(self) -> dict[str, Any]:
        return {"schema": SCHEMA, **codec.encode(self)}

    @classmethod
    def from_json(cls, value: Any) -> Report:
        codec.check_version(value, "schema", SCHEMA, "report")
        return codec.decode(cls, value)
