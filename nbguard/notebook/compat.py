"""All that nbguard needs of IPython, ipykernel and ipywidgets which differs between their versions."""

from __future__ import annotations

import sys
from typing import Any

from nbguard.companion.kernel_stderr import KernelStderr


def cell_label(shell: Any, file: str) -> str:
    """Such as "Cell In[3]", or nothing for a file that is no cell."""
    return " ".join(shell.compile.format_code_name(file) or ())


def cell_file(shell: Any, source: str) -> str:
    """Of the cell that is about to run."""
    return str(shell.compile.get_code_name(source, source, shell.execution_count))


def cell_files(shell: Any) -> dict[str, Any]:
    """Its keys are the files of the cells so far, oldest first."""
    return getattr(shell.compile, "_filename_map", {})


def takes_input(shell: Any) -> bool:
    return bool(getattr(shell.kernel, "_allow_stdin", True))


def event_loop(kernel: Any) -> Any:
    return kernel.io_loop.asyncio_loop


def stderr_of(shell: Any) -> KernelStderr:
    """Where ipykernel captures descriptor 2, its stream keeps the terminal's under another number."""
    for stream in (sys.stderr, getattr(getattr(shell, "kernel", None), "_stderr", None)):
        if (terminal := getattr(stream, "_original_stdstream_copy", None)) is not None:
            # On Linux both ends of a pipe are one file, so even an earlier redirect shows.
            return KernelStderr.now(terminal, getattr(stream, "_fid", 2) if sys.platform == "linux" else 2)
    return KernelStderr.now(2, 2)


def accordion(title: str, child: Any) -> Any:
    import ipywidgets

    return ipywidgets.Accordion([child], titles=[title])


def bundle_of(widget: Any) -> dict[str, Any]:
    return dict(widget._repr_mimebundle_())
