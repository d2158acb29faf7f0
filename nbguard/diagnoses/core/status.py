"""Turn evidence into the figures and words of the card's status line."""

from __future__ import annotations

from nbguard.diagnoses.core import wording
from nbguard.diagnoses.core.diagnosis import has
from nbguard.diagnoses.core.rank_names import names
from nbguard.diagnoses.core.whereabouts import has_left
from nbguard.model.code import Error
from nbguard.model.evidence import Distributed, Host, Loader, Rank, Worker
from nbguard.model.gpu import GpuState
from nbguard.model.kernel import Verdict
from nbguard.model.report import Finding, Health, LoaderStatus, RankStatus, Report, WorkerStatus
from nbguard.model.traits import Trait
from nbguard.model.units import duration
from nbguard.model.waits import Whereabouts

_MOST_LOADERS = 6
_MOST_FOLDED = 6  # lines for the ranks that are seen through the store
_TIGHT = 0.75  # memory figures are shown once this share of the limit is in use


def _health(worker: Worker, stuck: bool) -> Health:
    if worker.death and worker.phase != "interrupted":
        return "dead"
    if worker.ended:
        return "ended"
    if stuck:
        return "stuck"
    return "idle" if worker.phase == "idle" else "busy"


def _worker_status(worker: Worker, stuck: bool) -> WorkerStatus:
    return WorkerStatus(
        id=worker.id,
        pid=worker.process.pid,
        health=_health(worker, stuck),
        cpu_percent=worker.process.cpu_percent,
        rss=worker.process.private,
        delivered=worker.delivered,
        sample=worker.samples[0] if len(worker.samples) == 1 else None,
    )


def _loader_status(loader: Loader, where: Whereabouts | None, findings: tuple[Finding, ...]) -> LoaderStatus:
    stuck = {(each.loader, each.worker) for each in findings if each.code == "worker-stuck" and each.alarm}
    idle = has_left(loader, where)
    return LoaderStatus(
        key=loader.key,
        name=loader.name,
        dataset=loader.dataset,
        epoch=loader.own_epoch or loader.epoch,
        batch=loader.batch,
        total=loader.total,
        rate=0 if idle else round(loader.rate, 4),
        wait_share=0 if idle else round(loader.wait_share, 3),
        start_method=loader.start_method,
        workers=tuple(_worker_status(worker, (loader.key, worker.id) in stuck) for worker in loader.workers),
    )


def loader_statuses(
    loaders: tuple[Loader, ...], where: Whereabouts | None, findings: tuple[Finding, ...]
) -> tuple[LoaderStatus, ...]:
    """Return the status of the first few loaders. One that nothing uses is shown only if it has a finding."""
    troubled = {finding.loader for finding in findings}
    shown = [loader for loader in loaders if not loader.spare or loader.key in troubled]
    return tuple(_loader_status(loader, where, findings) for loader in shown[:_MOST_LOADERS])


def verdict(report: Report) -> Verdict:
    """Return the one word that sums up a kernel whose guarded cell has not ended."""
    if report.state == "died":
        return "died"
    codes = [finding.code for finding in report.alarms]
    if "kernel-frozen" in codes:
        return "frozen"
    if any(finding.stop or has(finding, Trait.STALL) for finding in report.alarms):
        return "stuck"
    if codes:
        return "at-risk"
    if report.retrying:
        return "retrying"
    if any(has(finding, Trait.SLOW) for finding in report.findings):
        return "slow"
    if report.where and any(has(finding, Trait.STALL) for finding in report.findings):
        return "slow"
    return "training"


def exception_words(error: Error) -> str:
    return "\n".join([wording.headline(error), *wording.whereabouts(error.frames)[:1]])


def memory_figures(host: Host, findings: tuple[Finding, ...]) -> tuple[int, ...]:
    """Return the bytes in use and their limit, if memory is tight or has a finding. Else return ()."""
    gauge = host.gauge("memory")
    at_issue = any(each.code == "out-of-memory" for each in findings)
    if gauge and (at_issue or gauge.used >= _TIGHT * gauge.limit):
        return gauge.used, gauge.limit
    return ()


def gpu_note(gpu: GpuState) -> str:
    if gpu.silent_for >= 5:
        return f"The NVIDIA driver has not answered for {duration(gpu.silent_for)}."
    return gpu.note


def rank_statuses(distributed: Distributed) -> tuple[RankStatus, ...]:
    """Return a line for each rank that this process has started, and a few for the rest of their job."""
    lines = [*map(_rank_status, distributed.ranks), *_folded(distributed)]
    if reader := _running_reader(distributed):
        lines += reader.report.ranks
    return tuple(lines)


def _running_reader(distributed: Distributed) -> Rank | None:
    """Return the rank, among those that this process has started, that is reading the job's store."""
    for rank in distributed.ranks:
        is_running = rank.alive and rank.report.state == "running" and not rank.evidence.freeze
        if is_running and rank.place.sees_the_job:
            return rank
    return None


def rank_0_alerts(distributed: Distributed, findings: tuple[Finding, ...]) -> bool:
    """Return whether every alarm is about a job whose rank 0 sends the alerts from another node."""
    reader = _running_reader(distributed)
    if reader is None or not reader.place.rank_0_alerts:
        return False
    return all(each.rank is not None or each.code.startswith("rank-") for each in findings if each.alarm)


def _folded(distributed: Distributed) -> list[RankStatus]:
    """Return one line for all the remote ranks that do the same thing. The rarest things come first."""
    under_a_cell = distributed.place is not None and bool(distributed.place.program)
    alike: dict[str, list[Rank]] = {}
    for rank in distributed.remote:
        if not (under_a_cell and rank.remote and rank.remote.nearby):  # the cell has a line for that one
            alike.setdefault(_doing(rank), []).append(rank)
    groups = sorted(alike.items(), key=lambda group: len(group[1]))
    if len(groups) > _MOST_FOLDED:
        rest = [rank for _, ranks in groups[_MOST_FOLDED - 1 :] for rank in ranks]
        groups[_MOST_FOLDED - 1 :] = [("doing other things", rest)]
    lines = []
    for doing, ranks in groups:
        freshest = min(ranks, key=lambda rank: rank.age)
        lines.append(RankStatus(names(ranks), 0, doing, freshest.report.loaders, freshest.report.progress))
    return lines


def _rank_status(rank: Rank) -> RankStatus:
    is_up_to_date = not (rank.death or rank.evidence.freeze)
    progress = rank.report.progress if is_up_to_date else None
    return RankStatus(rank.name, rank.pid, _doing(rank), rank.report.loaders[:1], progress)


def _doing(rank: Rank) -> str:
    if rank.death:
        return "gone"
    if rank.evidence.freeze:
        return "paused" if rank.evidence.kernel.stopped else "not answering"
    if rank.remote and rank.remote.silent_for:
        return "in a long call" if rank.remote.ping == "answered" else "not answering"
    if rank.remote and rank.remote.blocked and not rank.place.collective:
        return "blocked"
    collective = rank.place.collective
    return f"in {collective.name}" if collective and collective.seconds >= 2 else rank.report.state
