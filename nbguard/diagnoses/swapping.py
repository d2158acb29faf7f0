"""swapping: the memory that the run works with does not fit, so its time goes to paging."""

from __future__ import annotations

from collections.abc import Iterator

from nbguard.diagnoses.core import wording
from nbguard.diagnoses.core.diagnosis import Diagnosis
from nbguard.model.evidence import Evidence
from nbguard.model.report import Finding, Fix
from nbguard.model.units import duration, size
from nbguard.model.usage import Paging
from nbguard.patterns.usage import is_thrashing

_MATTERS_AFTER_S = 8.0


def _watch(evidence: Evidence) -> Iterator[Finding]:
    paging = evidence.usage.paging
    if paging is None or paging.seconds < _MATTERS_AFTER_S or not is_thrashing(paging):
        return
    yield Finding(
        "swapping",
        "warning",
        "Memory is full, and the run is slowed down by swapping",
        tuple(_lines(paging, evidence)),
        tuple(_fixes(paging, evidence)),
        "The system has moved some of the run's memory to swap, and must keep reading it back. "
        "That is much slower than RAM.",
    )


def _lines(paging: Paging, evidence: Evidence) -> Iterator[str]:
    yield f"At least {size(paging.swapped)} of the run's memory is in swap"
    yield f"It has waited for {paging.faults:,.0f} pages a second, for {duration(paging.seconds)}"
    if paging.stalled is not None:
        yield f"Processes wait for memory {paging.stalled:.0%} of the time"
    if evidence.host.held:
        yield f"The kernel and its workers hold {size(evidence.host.held)} of RAM"


def _fixes(paging: Paging, evidence: Evidence) -> Iterator[Fix]:
    host = evidence.host
    gauge = host.gauge("memory")
    has_unmeasured_children = evidence.waits.script is not None
    if gauge and host.held and not has_unmeasured_children and host.held + paging.swapped < gauge.used / 2:
        yield Fix("Close other notebooks and programs: they hold most of the memory")
    loader = max(evidence.loaders, key=lambda loader: loader.num_workers, default=None)
    workers_hold_most = host.held > 2 * evidence.kernel.rss
    if loader and loader.num_workers > 1 and workers_hold_most:
        half = loader.num_workers // 2
        summary = f"Use {half} of {loader.num_workers} workers: they hold most of the run's memory"
        yield wording.with_workers(evidence.cell, half, summary)
    yield Fix(
        "Keep less in memory: delete large variables that you no longer need with del, and load each "
        "sample only when it is used"
    )
    if evidence.loaders:
        yield wording.smaller_batches(evidence.loaders[0])


SWAPPING = Diagnosis(
    "swapping",
    priority=298,
    section="Host",
    manual="""A warning, on Linux: for 8 s, the kernel or its child processes have kept reading their memory
    back from swap, and that takes a fifth of the time or more. Swap that is only in use does not count, nor
    does memory that comes back once after a rest, nor reading a mapped file. Keep less in memory, use fewer
    workers, or close other notebooks.""",
    watch=_watch,
)
