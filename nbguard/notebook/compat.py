"""All that nbguard needs of IPython, ipykernel and ipywidgets which differs between their versions."""

from __future__ import annotations

import linecache
import sys
from collections.abc import Callable
from typing import Any

from nbguard.companion.kernel_stderr import KernelStderr
from nbguard.hooks import registry
from nbguard.hooks.installer import Installer


class CellFiles:
    """The file that IPython has made of each cell, and that cell's number."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._read = 1
        self._own = not hasattr(shell.compile, "_filename_map")  # IPython 7 keeps no such list
        self._numbers: dict[str, int] = {} if self._own else shell.compile._filename_map

    @property
    def numbers(self) -> dict[str, int]:
        """Oldest first."""
        history = self._shell.history_manager.input_hist_raw if self._own else ()
        start = self._read
        self._read = len(history)
        for number, source in enumerate(history[start:], start):
            # The history has dropped the newlines that a cell ended with.
            files = (self._file(source + "\n" * count, number) for count in range(4))
            if file := next(filter(linecache.cache.__contains__, files), None):
                self._numbers[file] = number
        return self._numbers

    def _file(self, source: str, number: int) -> str:
        return str(self._shell.compile.get_code_name(source, source, number))

    def running(self, source: str) -> tuple[str, int]:
        """Of the cell that has begun, or is about to."""
        file = self._file(source, self._shell.execution_count)
        history = self._shell.history_manager
        stored = history.input_hist_raw if history else [""]
        number = len(stored) - (stored[-1] == source.rstrip("\n") and file in linecache.cache)
        if self._own:
            self.numbers.setdefault(file, number)
        return file, self._numbers.get(file, number)


def is_the_users(shell: Any) -> bool:
    """VS Code and Colab send requests of their own, whose output nobody sees."""
    content = (getattr(shell, "parent_header", None) or {}).get("content", {})
    return bool(content and content.get("store_history", True) and not content.get("silent"))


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


def intercept_iopub(
    kernel: Any, overhear: Callable[[list[bytes]], None]
) -> tuple[Callable[[list[bytes]], None], Callable[[Callable[[], None]], None], Callable[[], None]]:
    """Gives three functions: to send unheard, to have work done in the sending thread, and to stop."""
    thread = getattr(kernel, "iopub_thread", None)
    if not hasattr(thread, "_really_send"):  # another kind of kernel, whose outputs are not followed
        return kernel.iopub_socket.send_multipart, lambda work: work(), lambda: None
    assert thread is not None
    stock = thread._really_send

    def send(frames: list[bytes], *args: Any, **kwargs: Any) -> None:
        overhear(frames)
        stock(frames, *args, **kwargs)

    hooks = Installer()
    hooks.install(registry.IOPUB_SEND, thread, "_really_send", send)
    return stock, thread.schedule, lambda: thread.schedule(hooks.remove)


def shell_ident(kernel: Any) -> Any:
    """The address of the front end whose message is being served, to which `input()` would go."""
    return kernel._parent_ident["shell"]


def accordion(title: str, child: Any) -> Any:
    import ipywidgets

    folded = ipywidgets.Accordion([child])
    folded.set_title(0, title)
    folded.selected_index = None  # ipywidgets 7 opens the first
    return folded


def bundle_of(widget: Any) -> dict[str, Any]:
    view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
    return {"application/vnd.jupyter.widget-view+json": view}
