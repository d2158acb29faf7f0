"""What the panel under a card offers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nbguard.model import codec
from nbguard.model.report import Report
from nbguard.views import markdown

MIME = "application/vnd.nbguard.panel+json"
SCHEMA = 1
_LABELS = {
    "experiment": "Insert a cell that sets CUDA_LAUNCH_BLOCKING",
    "save": "Insert a cell that saves the model",
}


@dataclass(frozen=True)
class Insert:
    label: str
    source: str


@dataclass(frozen=True)
class Offers:
    rerun: str  # the cell as it was, with no workers; empty where that is no fix
    free: bool  # GPU memory
    inserts: tuple[Insert, ...]
    markdown: str

    def to_json(self) -> dict[str, Any]:
        return {"schema": SCHEMA, **codec.encode(self)}


def offers_for(report: Report) -> Offers:
    fixes = report.findings[0].fixes
    cells = [fix for fix in fixes if fix.cell]
    chosen = [fix for fix in cells if fix.action != "save"][:1] + [
        fix for fix in cells if fix.action == "save"
    ]
    return Offers(
        next((fix.cell for fix in cells if fix.action == "workers-zero"), ""),
        any(fix.action == "free-gpu" for fix in fixes),
        tuple(Insert(_LABELS.get(fix.action, "Insert the fixed cell"), fix.cell) for fix in chosen),
        markdown.render(report),
    )
