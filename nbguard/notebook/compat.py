"""All that nbguard needs of IPython, ipykernel and ipywidgets which differs between their versions."""

from __future__ import annotations

import linecache
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from nbguard.companion.kernel_stderr import KernelStderr
from nbguard.hooks import registry
from nbguard.hooks.installer import Installer


class CellFiles:
    """Maps the file name that IPython gives each cell to that cell's number."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._next_to_read = 1  # an index into IPython's history
        self._from_history = not hasattr(shell.compile, "_filename_map")  # IPython 7 keeps no such map
        self._numbers: dict[str, int] = {} if self._from_history else shell.compile._filename_map

    @property
    def numbers(self) -> dict[str, int]:
        """The number of each cell's file, oldest first."""
        if self._from_history:
            self._read_history()
        return self._numbers

    def _read_history(self) -> None:
        from nbguard.probes.cell_text import captured_bodies  # not before a guard needs it

        history = self._shell.history_manager.input_hist_raw
        start = self._next_to_read
        self._next_to_read = len(history)
        for number, source in enumerate(history[start:], start):
            for text in (source, *captured_bodies(source).values()):
                files = self.files_of(text, number)
                file = next((file for file in files if file in linecache.cache), None)
                if file or text is not source:  # the body of a %%capture may be yet to run
                    self._numbers[file or self.file_of(text, number)] = number

    def file_of(self, source: str, number: int) -> str:
        return str(self._shell.compile.get_code_name(source, source, number))

    def files_of(self, stored: str, number: int) -> Iterator[str]:
        """Yield the files that a cell of the history may have. It has lost the newlines at its end."""
        for newlines in range(4):
            yield self.file_of(stored.rstrip("\n") + "\n" * newlines, number)

    def running(self, source: str) -> tuple[str, int]:
        """Return the file and number of the cell that has begun, or is about to."""
        file = self.file_of(source, self._shell.execution_count)
        history = self._shell.history_manager
        stored = history.input_hist_raw if history else [""]
        number = len(stored)
        if stored[-1] == source.rstrip("\n") and file in linecache.cache:  # it is in the history already
            number -= 1
        if self._from_history:
            self.numbers.setdefault(file, number)
        return file, self._numbers.get(file, number)


def is_the_users(shell: Any) -> bool:
    """Return whether the user sent this request.

    VS Code and Colab send their own, whose output nobody sees.
    """
    content = (getattr(shell, "parent_header", None) or {}).get("content", {})
    return bool(content and content.get("store_history", True) and not content.get("silent"))


def takes_input(shell: Any) -> bool:
    """Return whether the front end can answer `input()`. nbclient and papermill cannot."""
    return bool(getattr(shell.kernel, "_allow_stdin", True))


def captures_displays(shell: Any) -> bool:
    """Return whether %%capture or `capture_output` takes what is displayed now."""
    return type(shell.display_pub).__name__ == "CapturingDisplayPublisher"


def event_loop(kernel: Any) -> Any:
    return kernel.io_loop.asyncio_loop


def stderr_of(shell: Any) -> KernelStderr:
    """Find the kernel's stderr. Where ipykernel captures descriptor 2, the terminal has another number."""
    kernel = getattr(shell, "kernel", None)
    for stream in (sys.stderr, getattr(kernel, "_stderr", None)):
        terminal = getattr(stream, "_original_stdstream_copy", None)
        if terminal is not None:
            # On Linux both ends of a pipe are one file, so even an earlier redirect shows.
            capture = getattr(stream, "_fid", 2) if sys.platform == "linux" else 2
            return KernelStderr.now(terminal, capture)
    return KernelStderr.now(2, 2)


class Interception(NamedTuple):
    send: Callable[[list[bytes]], None]  # sends a message that is not overheard
    schedule: Callable[[Callable[[], None]], None]  # runs a function in the sending thread
    stop: Callable[[], None]


def intercept_iopub(kernel: Any, overhear: Callable[[list[bytes]], None]) -> Interception:
    """Call `overhear` with each message, just before the kernel sends it to its front ends."""
    thread = getattr(kernel, "iopub_thread", None)
    if not hasattr(thread, "_really_send"):  # another kind of kernel, whose outputs are not followed
        return Interception(kernel.iopub_socket.send_multipart, lambda work: work(), lambda: None)
    assert thread is not None
    stock = thread._really_send

    def send(frames: list[bytes], *args: Any, **kwargs: Any) -> None:
        overhear(frames)
        stock(frames, *args, **kwargs)

    hooks = Installer()
    hooks.install(registry.IOPUB_SEND, thread, "_really_send", send)
    return Interception(stock, thread.schedule, lambda: thread.schedule(hooks.remove))


def shell_ident(kernel: Any) -> Any:
    """Return the address of the front end whose message is being served. `input()` would go there."""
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
