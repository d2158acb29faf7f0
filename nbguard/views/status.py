"""The words of the status line, shared by every view."""

from __future__ import annotations

from typing import NamedTuple

from nbguard.model.codec import UNKNOWN
from nbguard.model.gpu import Gpu
from nbguard.model.progress import Count, LongTurn, Progress
from nbguard.model.report import LoaderStatus, RankStatus, Report, WorkerStatus
from nbguard.model.units import count_words, counted, duration, size, time_of_day

# Each state has its own shape, so that none depends on colour.
DOTS = {"busy": "●", "idle": "○", "stuck": "▲", "dead": "✕", "ended": "◌", UNKNOWN: "?"}
MARKS = {"error": "✕ Error", "warning": "▲ Warning", "note": "Note", UNKNOWN: "? Unknown severity"}
PRINTED = "The last lines that the cell printed:"
_MOST_DESCRIBED = 4
_MOST_GPUS = 2
_MOST_RANKS = 16
_ENDINGS = {
    "finished": "the {} finished",
    "failed": "the {} failed",
    "stopped": "the {} was stopped",
    "interrupted": "the {} was interrupted",
    "frozen": "the kernel is frozen",
    "died": "the kernel died",
    "ended": "the {} has ended",
    "inspected": "seen from outside",
    "explained": "read from a log",
}
_WORKER_WORDS = {"busy": "loading", "idle": "ready", "stuck": "stuck", "dead": "died", "ended": "ended"}


class WorkerGroup(NamedTuple):
    """The workers that are in one state."""

    health: str
    mark: str
    words: str  # such as "3 loading"
    workers: tuple[WorkerStatus, ...]


def verdict(report: Report, noun: str = "cell") -> str:
    """Return what has happened, and when. `noun` is what to call the guarded code."""
    if report.state == "running":
        if report.alarms:
            return "needs attention"
        return "retrying" if report.retrying else "running"
    words = _ENDINGS.get(report.state, "in an unknown state").format(noun)
    if not report.ended_at:
        return words
    # A death is often first read on another day.
    return f"{words} at {time_of_day(report.ended_at, with_date=report.state == 'died')}"


def figures(report: Report) -> list[str]:
    """Return the parts of the status line between the verdict and the workers."""
    return main_figures(report) + other_figures(report)


def main_figures(report: Report) -> list[str]:
    """Return the figures that say how far the run is."""
    parts = []
    if report.elapsed:
        parts.append(duration(report.elapsed))
    if len(report.loaders) > 1:
        parts.append(report.loaders[0].name or report.loaders[0].dataset)
    return parts + _progress(report.progress, report.loaders)


def other_figures(report: Report) -> list[str]:
    """Return the figures that say how it runs."""
    parts = _rates(report.loaders)
    for gpu in report.gpus[:_MOST_GPUS]:
        parts.append(f"GPU {gpu.index} {', '.join(gpu_figures(gpu))}".strip())
    if checkpoint := report.checkpoint:
        if checkpoint.at:
            parts.append(f"checkpoint {duration(checkpoint.age)} old")
        elif report.state == "running":
            parts.append("no checkpoint yet")
    if report.memory:
        parts.append(f"memory {' of '.join(map(size, report.memory))}")
    if report.noise:
        parts.append(f"{counted(report.noise, 'harmless message')} hidden")
    return parts


def _progress(progress: Progress | None, loaders: tuple[LoaderStatus, ...]) -> list[str]:
    if progress:
        return _position(progress)
    if not loaders:
        return []
    loader = loaders[0]  # all that a dead kernel or an older report has
    return [f"epoch {loader.epoch}", count_words(Count("batch", loader.batch, loader.total))]


def _position(progress: Progress) -> list[str]:
    parts = [count_words(count) for count in progress.counts]
    if progress.evaluation:
        words = f"evaluating, {count_words(progress.evaluation)}"
        if progress.evaluation_left:
            words += f", {progress.evaluation_left.words}"
        parts.append(words)
    if progress.loss is not None:
        parts.append(f"loss {progress.loss:.3g}")
    if progress.left:
        parts.append(f"{progress.left.words} in all" if progress.evaluation else progress.left.words)
    return parts


def _long_turn(turn: LongTurn) -> str:
    this = duration(turn.seconds)
    usual = duration(max(turn.usual_seconds, 0.1))
    if not turn.turns:
        return f"This {turn.unit} has taken {this}. The earlier ones took about {usual} each."
    return (
        f"This {turn.unit} has made about {counted(turn.turns, 'turn')} of its inner loop, in {this}. "
        f"The earlier ones made about {max(1, turn.usual_turns):,} each."
    )


def _rates(loaders: tuple[LoaderStatus, ...]) -> list[str]:
    if not loaders:
        return []
    loader = loaders[0]
    parts = []
    if loader.rate >= 0.5:
        decimals = 0 if loader.rate >= 100 else 1
        parts.append(f"{loader.rate:,.{decimals}f} batches/s")
    elif loader.rate:
        parts.append(f"{duration(1 / loader.rate)} a batch")
    if loader.rate or loader.wait_share:
        parts.append(f"{loader.wait_share:.0%} waiting for data")
    return parts


def further_lines(report: Report) -> list[str]:
    """Return the lines under the status line: where the cell is, notes, and one line for each rank."""
    lines = []
    if report.stop and report.stop.why:
        lines += [report.stop.why, report.stop.advice]
    if report.where:
        lines += report.where.splitlines()
    if report.progress and report.progress.long_turn:
        lines.append(_long_turn(report.progress.long_turn))
    if report.state == "ended":
        lines.append(
            "nbguard did not see how this cell ended. Its kernel was probably restarted or shut down."
        )
    if report.rerun:
        lead = "The rerun finished. It used" if report.state == "finished" else "This is a rerun, with"
        lines.append(
            f"{lead} num_workers=0. The cell is unchanged, so its next run will have its workers again."
        )
    if report.rerun_of:
        lines.append(f"Before the rerun: {report.rerun_of.title} [{report.rerun_of.code}]")
    if report.checkpoint:
        lines += report.checkpoint.notes
    if report.can_save:
        lines.append("To keep the training so far, run %nbguard save.")
    states_its_cause = report.error.startswith("CheckpointError")
    is_diagnosed = any(finding.severity == "error" for finding in report.findings)
    if report.error and not states_its_cause and not is_diagnosed:
        lines.append(f"There is no known cause for {report.error.splitlines()[0]}")
    lines += map(_rank_line, report.ranks[:_MOST_RANKS])
    return lines


def _rank_line(rank: RankStatus) -> str:
    parts = [f"{rank.name}: {rank.doing}", *_progress(rank.progress, rank.loaders), *_rates(rank.loaders)]
    if groups := worker_groups(rank.loaders):
        parts.append(workers_in_words(groups))
    return " · ".join(parts)


def gpu_figures(gpu: Gpu) -> list[str]:
    parts = []
    if gpu.lost:
        parts.append("lost")
    if gpu.utilisation is not None:
        parts.append(f"{gpu.utilisation}% busy")
    if gpu.memory_used is not None and gpu.memory_total:
        parts.append(f"{size(gpu.memory_used)} of {size(gpu.memory_total)}")
    if gpu.temperature is not None:
        parts.append(f"{gpu.temperature} °C")
    return parts


def worker_groups(loaders: tuple[LoaderStatus, ...]) -> list[WorkerGroup]:
    """Return the latest loader's workers, grouped by what they do. There are none once all have ended."""
    workers = loaders[0].workers if loaders else ()
    if all(worker.health == "ended" for worker in workers):
        return []
    groups = []
    for health, mark in DOTS.items():
        alike = tuple(worker for worker in workers if worker.health == health)
        if alike:
            words = f"{len(alike)} {_WORKER_WORDS.get(health, 'unknown')}"
            groups.append(WorkerGroup(health, mark, words, alike))
    return groups


def workers_in_words(groups: list[WorkerGroup]) -> str:
    return "workers: " + ", ".join(f"{group.mark} {group.words}" for group in groups)


def describe_workers(group: WorkerGroup) -> str:
    """Return a line for each of the first few workers of a group, for its tooltip."""
    return "\n".join(map(describe_worker, group.workers[:_MOST_DESCRIBED]))


def describe_worker(worker: WorkerStatus) -> str:
    parts = [f"worker {worker.id} (pid {worker.pid}): {worker.health}"]
    if worker.health not in ("dead", "ended"):
        parts.append(f"{worker.cpu_percent:.0f}% CPU")
        if worker.rss:
            parts.append(f"{size(worker.rss)} of its own")
    if worker.delivered is not None:
        parts.append(f"{counted(worker.delivered, 'batch', 'batches')} sent")
    if worker.sample is not None:
        parts.append(f"sample {worker.sample}")
    return ", ".join(parts)
