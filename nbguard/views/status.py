"""The words of the status line, shared by every view."""

from __future__ import annotations

from nbguard.model.codec import UNKNOWN
from nbguard.model.gpu import Gpu
from nbguard.model.report import LoaderStatus, Report, WorkerStatus
from nbguard.model.units import counted, duration, size

# Each state has its own shape, so that none depends on colour.
DOTS = {"busy": "●", "idle": "○", "stuck": "▲", "dead": "✕", "ended": "◌", UNKNOWN: "?"}
MARKS = {"error": "✕ Error", "warning": "▲ Warning", "note": "Note", UNKNOWN: "? Unknown severity"}
_MOST_DOTS = 32
_MOST_GPUS = 2
_MOST_RANKS = 16


def verdict(report: Report) -> str:
    if report.state != "running":
        return report.state
    if report.alarms:
        return "needs attention"
    return "retrying" if report.retrying else "running"


def figures(report: Report) -> list[str]:
    parts = [duration(report.elapsed)] if report.elapsed else []
    for loader in report.loaders[:1]:
        parts += [*([loader.name or loader.dataset] if len(report.loaders) > 1 else []), *_progress(loader)]
    parts += [
        " ".join([f"GPU {gpu.index}", ", ".join(gpu_figures(gpu))]).strip()
        for gpu in report.gpus[:_MOST_GPUS]
    ]
    if (kept := report.checkpoint) and (kept.at or report.state == "running"):
        parts.append(f"checkpoint {duration(kept.age)} old" if kept.at else "no checkpoint yet")
    if report.memory:
        parts.append(f"memory {' of '.join(map(size, report.memory))}")
    if report.noise:
        parts.append(f"{counted(report.noise, 'harmless message')} hidden")
    return parts


def _progress(loader: LoaderStatus) -> list[str]:
    of = f" of {loader.total:,}" if loader.total is not None else ""
    parts = [f"epoch {loader.epoch}", f"batch {loader.batch:,}{of}"]
    if loader.rate >= 0.5:
        parts.append(f"{loader.rate:,.{0 if loader.rate >= 100 else 1}f} batches/s")
    elif loader.rate:
        parts.append(f"{duration(1 / loader.rate)} a batch")
    return parts + ([f"{loader.wait_share:.0%} waiting for data"] if loader.rate or loader.wait_share else [])


def further_lines(report: Report) -> list[str]:
    """Under the figures: where the cell is, and each rank."""
    lines = [report.where] if report.where else []
    if report.state == "ended":
        lines.append(
            "nbguard did not see how this cell ended. Its kernel was probably restarted or shut down."
        )
    if report.rerun:
        lead = "The rerun finished. It used" if report.state == "finished" else "This is a rerun, with"
        lines.append(
            f"{lead} num_workers=0. The cell is unchanged, so its next run will have its workers again."
        )
    lines += report.checkpoint.notes if report.checkpoint else ()
    if report.can_save:
        lines.append("To keep the training so far, run %nbguard save.")
    is_our_refusal = report.error.startswith("CheckpointError")  # which says its own cause
    if (
        report.error
        and not is_our_refusal
        and not any(finding.severity == "error" for finding in report.findings)
    ):
        lines.append(f"There is no known cause for {report.error.splitlines()[0]}")
    for rank in report.ranks[:_MOST_RANKS]:
        parts = [
            f"{rank.name}: {rank.doing}",
            *(part for loader in rank.loaders for part in _progress(loader)),
        ]
        dots = "".join(
            DOTS[worker.health] for loader in rank.loaders for worker in loader.workers[:_MOST_DOTS]
        )
        lines.append(" · ".join([*parts, *([f"workers {dots}"] if dots else [])]))
    return lines


def gpu_figures(gpu: Gpu) -> list[str]:
    parts = ["lost"] if gpu.lost else []
    parts += [] if gpu.utilisation is None else [f"{gpu.utilisation}% busy"]
    if gpu.memory_used is not None and gpu.memory_total:
        parts.append(f"{size(gpu.memory_used)} of {size(gpu.memory_total)}")
    return parts + ([] if gpu.temperature is None else [f"{gpu.temperature} °C"])


def workers(report: Report) -> tuple[WorkerStatus, ...]:
    return report.loaders[0].workers[:_MOST_DOTS] if report.loaders else ()


def describe_worker(worker: WorkerStatus) -> str:
    parts = [f"worker {worker.id} (pid {worker.pid}): {worker.health}"]
    if worker.health not in ("dead", "ended"):
        parts += [f"{worker.cpu_percent:.0f}% CPU", size(worker.rss)]
    if worker.delivered is not None:
        parts.append(f"{counted(worker.delivered, 'batch', 'batches')} sent")
    if worker.sample is not None:
        parts.append(f"sample {worker.sample}")
    return ", ".join(parts)
