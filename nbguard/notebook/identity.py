"""Find out which notebook, kernel and cell is running, and get the code of earlier cells."""

from __future__ import annotations

import itertools
import linecache
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbguard.notebook import compat, transform
from nbguard.record.owner import Owner
from nbguard.run import unattended

if TYPE_CHECKING:
    from nbguard.record.flight import Cell

RERUN = "nbguardRerun"  # a key in a request's metadata
_VS_CODES_FILE = "__vsc_ipynb_file__"
_DEFINES = re.compile(r"\b(def|lambda|for)\b")


def in_vs_code(shell: Any) -> bool:
    """Return whether VS Code has set its variable. It may do so after nbguard is loaded."""
    return _VS_CODES_FILE in shell.user_ns


def notebook_of(shell: Any) -> str:
    return str(os.getenv("JPY_SESSION_NAME") or shell.user_ns.get(_VS_CODES_FILE) or "")


def owner_of(shell: Any, system_root: str = "/") -> Owner:
    """Describe this kernel as the owner of a flight record.

    The folder is the one that the kernel began in, since a notebook may `%cd` before it loads nbguard.
    """
    return Owner.this_process(notebook_of(shell), kernel_id_of(shell), system_root, shell.starting_dir)


def kernel_id_of(shell: Any) -> str:
    """Return Jupyter's id of this kernel, which is in the name of the connection file."""
    file = getattr(shell.kernel.parent, "connection_file", "")
    return Path(file).stem.removeprefix("kernel-") if file else ""


def cell_id_of(shell: Any) -> str:
    """Return the running cell's id, or "".

    VS Code sends the notebook's URL, which may be long, with the cell's id after the "#".
    """
    metadata = (getattr(shell, "parent_header", None) or {}).get("metadata", {})
    colab = metadata.get("colab")
    found = metadata.get("cellId")
    if not found and isinstance(colab, dict):
        found = colab.get("cell_id")
    return str(found or "").rpartition("#")[2][-200:]


def cells_before(shell: Any, running: str) -> list[str]:
    """Return the Python code of the cells that this kernel has run, without any run of the present one."""
    history = shell.history_manager
    if history is None:
        return []
    cells = zip(history.input_hist_raw, history.input_hist_parsed, strict=False)
    body = transform.body_of(running).strip()
    return [code for raw, code in cells if transform.body_of(raw).strip() != body]


def is_a_rerun(shell: Any) -> bool:
    """Return whether a Rerun button sent this request. It marks the request, and not the cell's text."""
    request = getattr(shell, "parent_header", None) or {}
    return request.get("metadata", {}).get(RERUN) is True


def options_of_runner(shell: Any) -> dict[str, Any] | None:
    """Return the options that `nbguard run` gives to every cell, or None if it did not send this request."""
    request = getattr(shell, "parent_header", None) or {}
    options = request.get("metadata", {}).get(unattended.METADATA)
    return options if isinstance(options, dict) else None


def request_of(shell: Any) -> str:
    """Return the id of the request being served, or "" if it is not an execute request."""
    header = (getattr(shell, "parent_header", None) or {}).get("header", {})
    return str(header["msg_id"]) if header.get("msg_type") == "execute_request" else ""


class Cells:
    """This kernel's cells, by the file names that they have in a stack."""

    def __init__(self, shell: Any) -> None:
        self._files = compat.CellFiles(shell)
        self._looked_at = 0  # how many of IPython's cells have been looked at
        self._with_code: list[str] = []  # the files of cells whose code may run later

    def label(self, file: str) -> str:
        """Return a name such as "Cell In[3]", or "" for a file that is not a cell."""
        number = self._files.numbers.get(file)
        return "" if number is None else f"Cell In[{number}]"

    def unsaved(self, source: str, saved: Callable[[str], bool]) -> Iterator[Cell]:
        """Yield the cell that is about to run, then unsaved ones that a stack could name, newest first."""
        from nbguard.record.flight import Cell  # not before a guard needs it

        current, number = self._files.running(source)
        files = self._files.numbers
        yield Cell(current, f"Cell In[{number}]", source)
        new_count = max(0, len(files) - self._looked_at)
        new = list(itertools.islice(reversed(files), new_count))
        self._looked_at = len(files)
        self._with_code += [file for file in reversed(new) if _DEFINES.search(_text(file))]
        for file in reversed(self._with_code):
            if file != current and not saved(file):
                yield Cell(file, self.label(file), _text(file))


def _text(file: str) -> str:
    return "".join(linecache.getlines(file))
