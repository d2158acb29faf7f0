"""Choose the buttons that a report offers: beside each fix on its card, and in the panel under its cell."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nbguard.model import codec
from nbguard.model.cell_change import MAGIC, CellChange
from nbguard.model.report import Finding, Fix, Headline, Report
from nbguard.views import markdown

MIME = "application/vnd.nbguard.panel+json"
SCHEMA = 1
_LABELS = {
    "experiment": "Insert a cell that sets CUDA_LAUNCH_BLOCKING",
    "save": "Insert a cell that saves the model",
}
_ENDED_IN_A_LIVE_KERNEL = ("finished", "failed", "stopped", "interrupted")


@dataclass(frozen=True)
class Insert:
    label: str
    source: str
    change: CellChange | None = None  # if there is one, it is applied to the cell as that is at the click
    recommended: bool = False


@dataclass(frozen=True)
class Offers:
    """What the panel shows."""

    rerun: str  # the cell's source with no workers, or "" if that would not help
    free: bool  # whether to offer "Free GPU memory"
    inserts: tuple[Insert, ...]  # cells that a button can add to the notebook
    markdown: str  # the report for a forum
    headline: Headline  # of the first finding
    severity: str
    fix: str  # the summary of the recommended fix
    action: str  # that fix's action
    kernel: str  # as in the report

    def to_json(self) -> dict[str, Any]:
        return {"schema": SCHEMA, **codec.encode(self)}


def insert_label(fix: Fix) -> str:
    """Return the label of the button that inserts this fix as a cell, or "" if there is nothing to insert."""
    if fix.action == "free-gpu":  # it has a button of its own
        return ""
    if fix.action in _LABELS:
        return _LABELS[fix.action]
    if fix.change or fix.cell.startswith(MAGIC):
        return "Insert the fixed cell"
    if fix.code.startswith(MAGIC):  # it is only the first line, of a cell that is not known
        return ""
    lines = (line.strip() for line in (fix.cell or fix.code).splitlines())
    if any(line and not line.startswith("#") for line in lines):
        return "Insert this code as a cell"
    return ""


def _kernel_can_go_on(report: Report) -> bool:
    """Return whether the cell has ended, and has left a kernel that can run it again."""
    if report.state not in _ENDED_IN_A_LIVE_KERNEL or not report.kernel:
        return False
    return not (report.cuda_is_dead or any(finding.restart for finding in report.findings))


def can_rerun(report: Report, fix: Fix) -> bool:
    """Return whether a button can apply this fix, by running the card's cell again without workers."""
    return fix.action == "workers-zero" and not report.retold and _kernel_can_go_on(report)


def can_free(report: Report, fix: Fix) -> bool:
    return fix.action == "free-gpu" and _kernel_can_go_on(report)


def can_stop(report: Report) -> bool:
    """Return whether to offer Stop: the cell runs, and its first alarm does not call for a restart."""
    if report.state != "running" or not report.alarms:
        return False
    return not any(fix.kind == "restart" for fix in report.alarms[0].fixes[:1])


def _inserts(finding: Finding) -> tuple[Insert, ...]:
    """Return the cells to insert: the best cure that has one, and the cell that saves the model."""
    first = finding.fixes[:1]
    fixes = [fix for fix in finding.fixes if insert_label(fix) and (fix.cell or fix in first)]
    cures = [fix for fix in fixes if fix.action != "save"]
    saves = [fix for fix in fixes if fix.action == "save"]
    inserts = []
    for fix in cures[:1] + saves:
        label = insert_label(fix)
        if not (fix.change or fix.action or fix.cell.startswith(MAGIC)):  # the panel shows no code
            label = "Insert the fix as a cell" if fix in first else "Insert another fix as a cell"
        elif fix.change and fix.change.flags and fix not in first:
            label += f" ({fix.change.flags})"
        inserts.append(Insert(label, fix.cell or fix.code, fix.change, recommended=fix in first))
    return tuple(inserts)


def offers_for(report: Report) -> Offers:
    finding = report.findings[0]
    recommended = finding.fixes[0] if finding.fixes else Fix("")
    return Offers(
        rerun=next((fix.cell for fix in finding.fixes if can_rerun(report, fix)), ""),
        free=any(can_free(report, fix) for fix in finding.fixes),
        inserts=_inserts(finding),
        markdown=markdown.render(report),
        headline=Headline(finding.code, finding.title),
        severity=finding.severity,
        fix=recommended.summary,
        action=recommended.action,
        kernel=report.kernel,
    )
