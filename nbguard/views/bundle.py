"""Render a report as a notebook output: a MIME bundle of text, HTML and JSON."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Any

from nbguard.model.report import MIME, Report
from nbguard.views import html, text

_MOST_BYTES = 7500  # of a card with no finding, in the saved notebook
_INDENT = 6  # of an output's lines there


def bundle(report: Report) -> dict[str, Any]:
    data = {"text/plain": text.render(report), "text/html": html.render(report), MIME: report.to_json()}
    if not report.findings and _saved_size(data) > _MOST_BYTES:
        data[MIME] = _without_details(report).to_json()
    return data


def _saved_size(data: dict[str, Any]) -> int:
    saved = json.dumps(data, indent=1)
    lines = saved.count("\n") + 2 * saved.count("\\n")  # each line of a text is saved as a string
    return len(saved) + _INDENT * lines


def _without_details(report: Report) -> Report:
    """Leave out the lists that grow with the machine, and the curve, which the card has as a picture."""
    return replace(
        report,
        loaders=tuple(replace(loader, workers=()) for loader in report.loaders),
        gpus=tuple(replace(gpu, users=()) for gpu in report.gpus[:2]),
        ranks=tuple(replace(rank, loaders=(), progress=None) for rank in report.ranks),
        progress=report.progress and replace(report.progress, curve=()),
    )
