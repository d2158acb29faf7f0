"""List everything that has gone wrong as a `Failure`, for the diagnoses to explain.

The failures of one loader, or of one pool, are then folded into a single finding for their root cause.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from nbguard.diagnoses.core import wording, worker_groups
from nbguard.model.children import ChildWorker, DeadChild, WorkerGroup
from nbguard.model.code import Error, Frames
from nbguard.model.evidence import Evidence, Loader, LostBatch, Rank, Worker
from nbguard.model.process import Death, Process
from nbguard.model.report import Finding, Fix, Severity
from nbguard.model.units import counted
from nbguard.patterns import waits

_FROM_LAUNCHERS = ("ProcessRaisedException", "ProcessExitedException", "ChildFailedError")
_INTERRUPT_S = 2.0  # for this long after an interrupt, a worker's death may be due to it
_SETTLE_S = 0.5  # the time that torch gets to raise an error by itself, before we call a wait hopeless


@dataclass(frozen=True)
class Failure:
    """One thing that has gone wrong: a lost batch, a dead worker, Process or command, or an exception."""

    loader: Loader | None
    error: Error | None
    severity: Severity = "error"
    hopeless: bool = False  # the cell is waiting for something that can never come
    lost: LostBatch | None = None
    dead: Worker | None = None  # a DataLoader's worker that has died
    printed: bool = False  # known only from stderr, where anyone may print anything
    of_a_rank: bool = False  # it happened in a rank, so any CUDA context that it ended was not the kernel's
    logged: bool = False  # from a log that the user has asked about

    group: WorkerGroup | None = None  # the pool or the Processes that `member` belongs to
    member: ChildWorker | None = None  # a pool's worker or a Process that has died
    child: DeadChild | None = None  # a command that has died, or a Process that is reported like one

    @property
    def death(self) -> Death | None:
        victim = self.dead or self.member or self.child
        return victim.death if victim else None

    @property
    def worker(self) -> int | None:
        if self.lost:
            return self.lost.worker
        if self.dead:
            return self.dead.id
        return self.error.worker if self.error else None

    @property
    def in_another_program(self) -> bool:
        """Whether it happened in a command or a rank, whose variables are not the kernel's."""
        return self.child is not None or self.of_a_rank

    @property
    def text(self) -> str:
        return self.error.full_text if self.error else ""

    @property
    def consequence(self) -> str:
        """What a lost batch means for the loop, in words that end a title."""
        if self.logged:
            return "so the loop waits for ever"
        if self.hopeless:
            return "so this loop would wait for ever"
        if self.severity == "error":
            return "so the loader timed out"
        return "so the loop will never get it"

    @property
    def _samples(self) -> tuple[int, ...]:
        if self.lost:
            return self.lost.samples
        return self.dead.samples if self.dead else ()

    def finding(
        self,
        code: str,
        title: str,
        explanation: str,
        evidence: Iterable[str],
        fixes: Iterable[Fix],
        event: str = "",
        at: Frames = (),
    ) -> Finding:
        """Make a finding with this failure's severity, loader, worker and samples.

        `at` is a stack whose line of the user's is known to be where it happened.
        """
        return Finding(
            code,
            self.severity,
            title,
            tuple(dict.fromkeys(evidence)),
            tuple(fixes),
            explanation,
            samples=self._samples,
            event=event,
            loader=self.loader.key if self.loader else None,
            worker=self.worker,
            stop="cannot-finish" if self.hopeless else "",
            excerpt=wording.excerpt(at),
        )


def cell_waits_for(loader: Loader, kernel: Process) -> bool:
    """Return whether the cell waits for a batch: itself, or through a thread that it is blocked on."""
    if loader.wait is None:
        return False
    if loader.wait.by_cell:
        return True
    others = tuple(thread for thread in kernel.threads if not waits.at_result_queue(thread.frames))
    return kernel.still_for >= 2 and waits.is_blocked(replace(kernel, threads=others))


def _lost_batches(loader: Loader, kernel: Process) -> Iterator[Failure]:
    timed_out = loader.error is not None and "DataLoader timed out" in loader.error.message
    for lost in loader.lost:
        hopeless = lost.blocking and not loader.own_timeout and cell_waits_for(loader, kernel)
        severity: Severity = "error" if hopeless or timed_out else "warning"
        yield Failure(loader, lost.error, severity, hopeless=hopeless, lost=lost)


def as_if_interrupted(worker: Worker, death: Death) -> bool:
    """Return whether the worker died in a way that an interrupt could have caused."""
    if death.error:
        # A new worker that was sent only half of its dataset cannot unpickle it.
        torn = worker.phase == "starting" and death.error.kind in ("EOFError", "UnpicklingError")
        return torn or "KeyboardInterrupt" in death.error.full_text
    plain = not death.signal and death.exit_code in (None, 0, 1)
    return plain or death.signal in ("SIGINT", "SIGTERM", "STATUS_CONTROL_C_EXIT")


def _ended_gently(worker: Worker, death: Death) -> bool:
    """Return whether an interrupt, or a library's own tidying up, may have ended the worker."""
    if death.exit_code == 0 or death.signal in ("SIGINT", "SIGTERM") or worker.phase == "idle":
        return True
    if death.error:
        return death.error.kind == "KeyboardInterrupt"
    return worker.phase in ("unknown", "starting") and not death.signal


def _torch_cannot_notice(loader: Loader, death: Death) -> bool:
    """Return whether torch is at a point where it will never notice this death.

    It notices one while it polls its queue, but not while it writes to a new worker or reads the rest of a
    message.
    """
    if loader.wait is None or not loader.wait.frames:
        return False
    top = loader.wait.frames[-1]
    writing = loader.failed_to_start and top.within("popen_spawn", "/reduction.py")
    reading = death.mid_message and top.function in ("_recv", "_get_more_data")
    return writing or reading


def _deaths(loader: Loader, evidence: Evidence) -> Iterator[Failure]:
    """Yield a failure for each of the loader's dead workers that matters."""
    settled = loader.wait is not None and loader.wait.seconds >= _SETTLE_S
    named_in_error = evidence.error is not None and "DataLoader" in evidence.error.message
    noticed = bool(loader.error or evidence.logged or named_in_error)
    just_interrupted = evidence.interrupted_ago is not None and evidence.interrupted_ago < _INTERRUPT_S
    for worker in loader.workers:
        death = worker.death
        if death is None:
            continue
        # The kernel's own interrupt reaches its workers too, and a second one can land as they are tidied up.
        if just_interrupted and as_if_interrupted(worker, death):
            continue
        # A gentle end matters only if somebody goes on to need the worker.
        if _ended_gently(worker, death) and not (noticed or settled):
            continue
        hopeless = settled and _torch_cannot_notice(loader, death) and cell_waits_for(loader, evidence.kernel)
        yield Failure(loader, death.error, hopeless=hopeless, dead=worker)


def _told_as_a_rank(member: ChildWorker, ranks: tuple[Rank, ...], oom_kills: int) -> bool:
    """Return whether to leave this death to rank-crashed.

    A rank's own record says more, unless the system has killed a process for lack of memory.
    """
    if oom_kills:
        return False
    return any(
        rank.pid == member.process.pid and rank.place.rank is not None and (rank.alive or rank.death)
        for rank in ranks
    )


def _deaths_in_a_group(group: WorkerGroup, evidence: Evidence) -> Iterator[Failure]:
    """Yield a failure for each dead member that matters.

    A Process that nothing waits to hear from is reported like a command, and only if a signal ended it.
    """
    oom_kills = evidence.host.oom_kills
    for member, hopeless in worker_groups.losses(group, evidence.kernel, evidence.error):
        death = member.death or Death(None)
        owes_a_message = group.for_a_message and death.signal
        failed_to_start = death.error and member.phase == "starting"
        if group.kind != "process" or hopeless or owes_a_message or failed_to_start:
            did_harm = hopeless or worker_groups.had_work(group, member) or evidence.error
            severity: Severity = "error" if did_harm else "warning"
            yield Failure(None, death.error, severity, hopeless=hopeless, group=group, member=member)
        elif death.signal and death.signal != "SIGPIPE":
            if _told_as_a_rank(member, evidence.distributed.ranks, oom_kills):
                continue
            name = f"{member.name} ({member.function})" if member.function else member.name
            child = DeadChild(name, member.process.pid, death, oom_kills=oom_kills)
            yield Failure(None, None, child=child)


def _failed_commands(children: tuple[DeadChild, ...], ranks: tuple[Rank, ...]) -> Iterator[Failure]:
    """Yield a failure for each command, except for a traceback of which a rank's own guard knows more."""
    for child in children:
        error = child.death.error
        if error is None:
            yield Failure(None, Error("", "\n".join(child.last_words)), child=child)
        elif not _told_by_a_rank(error, ranks):
            yield Failure(None, error, child=child, of_a_rank=True)


def _told_by_a_rank(error: Error, ranks: tuple[Rank, ...]) -> bool:
    if error.kind in (*_FROM_LAUNCHERS, "TrainingStopped"):
        return bool(ranks)
    return any(rank.evidence.error for rank in ranks)


def _is_a_repeat(error: Error, loaders: tuple[Loader, ...], ranks: tuple[Rank, ...]) -> bool:
    """Return whether the cell's error only repeats a loader's error or, from a launcher, a rank's failure."""
    if ranks and error.kind in _FROM_LAUNCHERS:
        return True
    return any(loader.error and loader.error.text == error.text for loader in loaders)


def _gather(evidence: Evidence) -> Iterator[list[Failure]]:
    """Yield the failures in lists that share a root cause, such as those of one loader or of one log."""
    if evidence.logged:
        loader = evidence.loaders[0]
        found = [*_deaths(loader, evidence), *_lost_batches(loader, evidence.kernel)]
        found += [Failure(loader, error) for error in evidence.logged]
        yield [replace(failure, severity="error", logged=True) for failure in found]
        return
    for loader in evidence.loaders:
        failures = [*_deaths(loader, evidence), *_lost_batches(loader, evidence.kernel)]
        if loader.error:
            failures.append(Failure(loader, loader.error))
        yield failures
    for group in evidence.waits.worker_groups:
        yield list(_deaths_in_a_group(group, evidence))
    yield list(_failed_commands(evidence.dead_children, evidence.distributed.ranks))
    if evidence.error and not _is_a_repeat(evidence.error, evidence.loaders, evidence.distributed.ranks):
        yield [Failure(evidence.loaders[0] if evidence.loaders else None, evidence.error)]
    yield [Failure(None, printed, printed=True) for printed in evidence.stderr.printed]


def root_failures(
    evidence: Evidence,
    explain: Callable[[Failure, Evidence], Finding | None],
    order: Callable[[Finding], tuple[int, float]],
) -> list[Finding]:
    """Return one finding for each list of related failures: the first by `order`, which mentions the rest."""
    roots = []
    for failures in _gather(evidence):
        findings = [finding for failure in failures if (finding := explain(failure, evidence))]
        if not findings:
            continue
        root = min(findings, key=lambda finding: (order(finding), not finding.stop))
        others = [finding for finding in findings if finding is not root]
        lines = [f"Also: {finding.title}" for finding in others if finding.code != root.code][:2]
        repeats = [finding for finding in others if finding.code == root.code]
        if not failures[0].death:
            repeats = [finding for finding in repeats if finding.worker is not None]
        if repeats and not evidence.logged:
            lines.append(f"The same happened {counted(len(repeats), 'more time')}")
        stop = next((finding.stop for finding in findings if finding.stop), root.stop)
        roots.append(replace(root, evidence=root.evidence + tuple(dict.fromkeys(lines)), stop=stop))
    return roots
