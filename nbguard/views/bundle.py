"""Render a report as a notebook output: a MIME bundle of text, HTML and JSON."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from nbguard.model.report import MIME, Report
from nbguard.views import html, text

_MOST_WORKERS = 8  # in the JSON of a card with no finding, which must stay small in the saved notebook


def bundle(report: Report) -> dict[str, Any]:
    stored = report if report.findings else _with_few_workers(report)
    return {"text/plain": text.render(report), "text/html": html.render(report), MIME: stored.to_json()}


def _with_few_workers(report: Report) -> Report:
    loaders = []
    room = _MOST_WORKERS
    for loader in report.loaders:
        workers = loader.workers[:room]
        room -= len(workers)
        loaders.append(replace(loader, workers=workers))
    return replace(report, loaders=tuple(loaders))
