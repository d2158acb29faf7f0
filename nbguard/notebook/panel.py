"""The ipywidgets panel. It comes when the cell has ended, since a busy kernel hears no clicks."""

from __future__ import annotations

from typing import Any

import ipywidgets as widgets

from nbguard.model.report import Report
from nbguard.notebook import compat
from nbguard.notebook.freeing import free_gpu_memory
from nbguard.notebook.rerun import Rerun
from nbguard.views import html, markdown

RERUN = "Rerun with num_workers=0"
_INSERT = {"experiment": "Insert a cell that sets CUDA_LAUNCH_BLOCKING"}


def _rerun_row(shell: Any, source: str) -> Any:
    rerun = Rerun(shell, source)
    button = widgets.Button(description=RERUN, button_style="primary", layout={"width": "auto"})
    label = widgets.Label(
        "A rerun starts this cell from the top, so it repeats the training steps already done."
    )

    def done(succeeded: bool) -> None:
        label.value = "The rerun finished." if succeeded else "The rerun ended early. Its output is below."

    def clicked(_: object) -> None:
        if not button.disabled:
            button.disabled, label.value = True, "Running the cell again, without workers…"
            rerun.start(done)

    button.on_click(clicked)
    return widgets.HBox([button, label], layout={"flex_flow": "row wrap"})


def _free_row(shell: Any) -> Any:
    button = widgets.Button(description="Free GPU memory", button_style="primary", layout={"width": "auto"})
    label = widgets.Label("Drops the tensors that this error's traceback still holds.")
    button.on_click(lambda _: setattr(label, "value", free_gpu_memory(shell)))
    return widgets.HBox([button, label], layout={"flex_flow": "row wrap"})


def make_panel(shell: Any, report: Report) -> Any:
    fixes = [fix for fix in report.findings[0].fixes if fix.cell]
    rows = [_rerun_row(shell, fix.cell) for fix in fixes if fix.action == "workers-zero"]
    rows += [_free_row(shell) for fix in report.findings[0].fixes if fix.action == "free-gpu"]
    offers = [
        (_INSERT.get(fix.action, "Insert the fixed cell"), fix) for fix in fixes if fix.action != "save"
    ][:1]
    offers += [("Insert a cell that saves the model", fix) for fix in fixes if fix.action == "save"]
    if offers:
        buttons = [html.insert_button(label, fix.cell, hint=fix is offers[0][1]) for label, fix in offers]
        rows.append(widgets.HBox(list(map(widgets.HTML, buttons))))
    text = widgets.Textarea(markdown.render(report), rows=12, layout={"width": "98%"})
    rows.append(compat.accordion("Report to paste in a forum (home paths and tokens removed)", text))
    return widgets.VBox(rows, layout={"max_width": "900px"})


def show_panel(shell: Any, report: Report) -> None:
    data = compat.bundle_of(make_panel(shell, report))
    data["text/plain"] = "nbguard: run %nbguard report for a copy of this report to paste in a forum."
    shell.display_pub.publish(data)
