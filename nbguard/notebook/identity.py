"""Which notebook, kernel and cell this is, and the code of the cells so far."""

from __future__ import annotations

import linecache
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nbguard.record.flight import Cell

_DEFINES = re.compile(r"\b(def|lambda|for)\b")


def notebook_of(shell: Any) -> str:
    return str(os.getenv("JPY_SESSION_NAME") or shell.user_ns.get("__vsc_ipynb_file__") or "")


def kernel_id_of(shell: Any) -> str:
    """Jupyter names the connection file after it."""
    file = getattr(shell.kernel.parent, "connection_file", "")
    return Path(file).stem.removeprefix("kernel-") if file else ""


def cell_id_of(shell: Any) -> str:
    request = getattr(shell, "parent_header", None) or {}
    return str(request.get("metadata", {}).get("cellId") or "")[:200]


def request_of(shell: Any) -> str:
    """The id of the request being served, if it is one to execute."""
    header = (getattr(shell, "parent_header", None) or {}).get("header", {})
    return str(header["msg_id"]) if header.get("msg_type") == "execute_request" else ""


class Cells:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._plain: set[str] = set()  # cells that left no code behind

    def label(self, file: str) -> str:
        label = self._shell.compile.format_code_name(file)
        return " ".join(label) if label else ""

    def unsaved(self, source: str, saved: Callable[[str], bool]) -> Iterator[Cell]:
        """The cell that is about to run, and then those that a stack could point into, newest first."""
        from nbguard.record.flight import Cell  # not before a guard needs it

        compiler = self._shell.compile
        current = compiler.get_code_name(source, source, self._shell.execution_count)
        yield Cell(current, self.label(current) or "The running cell", source)
        for file in reversed(getattr(compiler, "_filename_map", {})):
            if file == current or file in self._plain or saved(file):
                continue
            text = "".join(linecache.getlines(file))
            if _DEFINES.search(text):
                yield Cell(file, self.label(file), text)
            else:
                self._plain.add(file)
