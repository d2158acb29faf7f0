"""nbclient's client, changed to keep only the outputs that are worth having in the morning."""

from __future__ import annotations

import contextlib
import re
import weakref
from typing import Any

from nbclient import NotebookClient
from nbformat import NotebookNode, ValidationError, v4

from nbguard.log import logger
from nbguard.model.codec import FormatError
from nbguard.model.report import MIME, Report
from nbguard.runner.outputs import Trimmer

_WIDGET = "application/vnd.jupyter.widget-view+json"
# IPython says this at the notebook's own `%load_ext nbguard`, since the runner was first.
_LOADED = re.compile(
    r"The nbguard extension is already loaded\. To reload it, use:\n(  %reload_ext nbguard\n)?"
)
_LAST_OUTPUTS_S = 30  # after a cell's end, on a busy machine


class Client(NotebookClient):
    def __init__(self, notebook: NotebookNode, manager: Any) -> None:
        super().__init__(
            notebook, manager, log=logger, iopub_timeout=_LAST_OUTPUTS_S, shell_timeout_interval=1
        )
        self.report: Report | None = None  # on the running cell's card
        self.has_news = False  # an output has changed
        self._trimmer = Trimmer()
        # The outputs that can be updated, by their display id and their own. nbclient knows them by their
        # place, which trimming changes.
        self._displays: weakref.WeakValueDictionary[tuple[str, int], NotebookNode] = (
            weakref.WeakValueDictionary()
        )

    def process_message(
        self, msg: dict[str, Any], cell: NotebookNode, cell_index: int
    ) -> NotebookNode | None:
        self.has_news = True
        content = msg["content"]
        kind = msg["msg_type"]
        if kind.startswith("comm"):  # with no widgets, what an Output widget would hold goes into the cell
            return None
        if kind == "stream":
            content["text"] = _LOADED.sub("", content["text"])
            if not content["text"]:
                return None
        try:
            if kind in ("display_data", "update_display_data", "execute_result"):
                if _WIDGET in content["data"]:
                    return None
                self._note_report(content["data"])
                self._update_displays(content)
            return super().process_message(msg, cell, cell_index)
        except ValidationError:
            logger.debug("An output is not valid, and is left out", exc_info=True)
            return None

    def output(
        self, outs: list[NotebookNode], msg: dict[str, Any], display_id: str | None, cell_index: int
    ) -> NotebookNode | None:
        output = super().output(outs, msg, None, cell_index)
        if output:
            if display_id:
                self._displays[display_id, id(output)] = output
            self._trimmer.tidy(outs)
        return output

    def _note_report(self, data: dict[str, Any]) -> None:
        if MIME in data:
            with contextlib.suppress(FormatError):
                report = Report.from_json(data[MIME])
                if report.state != "died":  # that is the card of an earlier kernel
                    self.report = report

    def _update_displays(self, content: dict[str, Any]) -> None:
        display_id = (content.get("transient") or {}).get("display_id")
        shown = [output for (name, _), output in self._displays.items() if name == display_id]
        for output in shown:
            new = v4.new_output("display_data", content["data"], metadata=content["metadata"])
            output.data = new.data
            output.metadata = new.metadata
