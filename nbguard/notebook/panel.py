"""The panel: the first finding, its fix and its buttons, at the end of the cell's output. It comes when
the cell has ended, since a busy kernel gets no clicks.

One output holds it twice: as data, which the Lab extension draws, and as widgets for other front ends.
"""

from __future__ import annotations

from typing import Any

import ipywidgets as widgets

from nbguard.model.report import Report
from nbguard.notebook import compat
from nbguard.notebook.freeing import free_gpu_memory
from nbguard.notebook.rerun import Rerun, cuda_is_dead
from nbguard.views import html
from nbguard.views.offers import MIME, Offers, offers_for

RERUN = "Rerun with num_workers=0"


def _rerun_button(shell: Any, offers: Offers, answer: Any) -> Any:
    rerun = Rerun(shell, offers.rerun, offers.headline)
    button = widgets.Button(description=RERUN, layout={"width": "auto"})

    def done(succeeded: bool) -> None:
        button.disabled = False
        answer.value = "The rerun finished." if succeeded else "The rerun ended early. Its output is below."

    def clicked(_: object) -> None:
        if button.disabled:
            return
        button.disabled = True
        if cuda_is_dead():
            answer.value = (
                "An error has broken CUDA in this kernel. Restart it, and run the earlier cells first."
            )
            return
        answer.value = "Running the cell again, without workers…"
        rerun.start(done)

    button.on_click(clicked)
    return button


def _free_button(shell: Any, answer: Any) -> Any:
    button = widgets.Button(
        description="Free GPU memory",
        tooltip="Drops the tensors that this error's traceback still holds.",
        layout={"width": "auto"},
    )
    button.on_click(lambda _: answer.set_trait("value", free_gpu_memory(shell)))
    return button


def _widgets(shell: Any, offers: Offers) -> Any:
    answer = widgets.HTML()  # a Label would not wrap
    buttons = []
    if offers.rerun:
        buttons.append(_rerun_button(shell, offers, answer))
        answer.value = (
            "A rerun starts this cell from the top, without later edits, so it repeats the training steps."
        )
    if offers.free:
        buttons.append(_free_button(shell, answer))
    buttons += [widgets.HTML(html.insert_button(each.label, each.source)) for each in offers.inserts]
    rows = [widgets.HTML(html.headline(offers))]
    if buttons:
        rows += [widgets.HBox(buttons, layout={"flex_flow": "row wrap", "align_items": "center"}), answer]
    if offers.inserts:
        rows.append(widgets.HTML(html.hint()))
    text = widgets.HTML(html.copyable(offers.markdown))
    rows.append(compat.accordion("Report to paste in a forum (home paths and tokens removed)", text))
    return widgets.VBox(rows, layout={"max_width": "900px"})


def show_panel(shell: Any, report: Report) -> None:
    offers = offers_for(report)
    data = compat.bundle_of(_widgets(shell, offers)) | {MIME: offers.to_json()}
    data["text/plain"] = "nbguard: run %nbguard report for a copy of this report to paste in a forum."
    shell.display_pub.publish(data)
