"""Find out which notebook, kernel and cell is running, and get the code of earlier cells."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbguard.notebook import compat, transform
from nbguard.record.owner import Owner
from nbguard.run import unattended

if TYPE_CHECKING:
    from nbguard.model.report import Headline

RERUN = "nbguardRerun"  # a key in a request's metadata
RERUN_OF = "nbguardRerunOf"  # another, with the code and title of the finding that the rerun replaces
_VS_CODES_FILE = "__vsc_ipynb_file__"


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


def kernel_session_of(shell: Any) -> str:
    """Return the id in each message of this kernel, which a restart changes.

    It is "" where nobody could press a button: in a terminal, and under nbclient and papermill.
    """
    session = getattr(getattr(shell, "kernel", None), "session", None)
    return str(session.session) if session and compat.takes_input(shell) else ""


def whole_cell(shell: Any, running: str) -> str:
    """Return the running cell with any magic above it. %%capture runs its body as a cell of its own."""
    request = getattr(shell, "parent_header", None) or {}
    sent = str(request.get("content", {}).get("code", ""))
    body = running.strip()
    if body and sent.lstrip().startswith("%%") and sent.rstrip().endswith(body):
        return sent
    return running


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


def finding_before_rerun(shell: Any) -> Headline | None:
    """Return the finding whose Rerun button sent this request, if one did."""
    from nbguard.model.report import Headline  # not before a guard needs it

    if not is_a_rerun(shell):
        return None
    match shell.parent_header["metadata"].get(RERUN_OF):
        case {"code": str(code), "title": str(title)}:
            return Headline(code, title)
    return None


def options_of_runner(shell: Any) -> dict[str, Any] | None:
    """Return the options that `nbguard run` gives to every cell, or None if it did not send this request."""
    request = getattr(shell, "parent_header", None) or {}
    options = request.get("metadata", {}).get(unattended.METADATA)
    return options if isinstance(options, dict) else None


def request_of(shell: Any) -> str:
    """Return the id of the request being served, or "" if it is not an execute request."""
    header = (getattr(shell, "parent_header", None) or {}).get("header", {})
    return str(header["msg_id"]) if header.get("msg_type") == "execute_request" else ""
