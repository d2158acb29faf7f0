"""Read a run from its flight record, when its kernel is dead or frozen and cannot report."""

from __future__ import annotations

from dataclasses import replace

from nbguard.diagnoses.core.status import loader_statuses
from nbguard.model.evidence import Evidence, Loader
from nbguard.model.process import Process
from nbguard.model.report import Finding, Report, State
from nbguard.probes.cell_text import StoredCells
from nbguard.probes.sources import Sources
from nbguard.record import layout
from nbguard.record.reading import Record


def saved_sources(record: Record) -> Sources:
    """Return the sources of the cells that the record has kept."""
    return Sources(StoredCells(record.cells, record.run.file))


def last_evidence(record: Record) -> Evidence:
    """Return the evidence of the last tick, with the exact batch from the record's counters."""
    evidence = record.evidence if record.in_a_cell else Evidence()
    counters = record.counters
    loaders = evidence.loaders
    if record.running and counters[layout.EPOCH]:
        latest = loaders[0] if loaders else Loader(0, "")
        total = counters[layout.TOTAL] or None
        latest = replace(
            latest, own_epoch=None, epoch=counters[layout.EPOCH], batch=counters[layout.BATCH], total=total
        )
        loaders = (latest, *loaders[1:])
    return replace(evidence, loaders=loaders, kernel=Process(record.owner.pid))


def report_on(
    record: Record, evidence: Evidence, findings: tuple[Finding, ...], state: State, at: float
) -> Report:
    """Return the record's last report with these findings, brought up to the Unix time `at`."""
    elapsed = round(max(0.0, at - record.run.began), 2) if record.in_a_cell else 0.0
    last = record.state.report if record.running else Report()
    kept = last.checkpoint
    if kept and kept.at:
        last = replace(last, checkpoint=replace(kept, age=round(max(0.0, at - kept.at), 1)))
    statuses = loader_statuses(evidence.loaders, evidence.waits.where, findings)
    last = replace(last, progress=None)  # it is out of date, and the counters have the exact batch
    return replace(last, findings=findings, state=state, elapsed=elapsed, loaders=statuses, where="")
