"""Fill in a frame's source line and the lines around it, and say whose code it is."""

from __future__ import annotations

import functools
import linecache
import os
import re
import sysconfig
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nbguard.model.code import Error, Frame, Frames, Origin
from nbguard.probes import cell_text, timed_code
from nbguard.probes.cell_text import KnownCells, StoredCells
from nbguard.record.flight import Cell

_INSTALLED = re.compile(r"[/\\](?:site|dist)-packages[/\\](\w*)")
_RUNTIME = {"torch", "IPython", "ipykernel", "ipykernel_launcher", "nbguard", "tornado", "traitlets", "zmq"}
_RUNTIME_FOLDERS = tuple(
    os.path.normcase(os.path.join(folder, ""))
    for folder in (sysconfig.get_path("stdlib"), os.path.dirname(os.__file__), Path(__file__).parents[1])
)
# The standard library of a kernel that lives in another environment than this process.
_ANOTHER_PYTHON = re.compile(
    r"/lib(64)?/python\d\.\d+t?/|(?i:\\(envs\\[^\\]+|\w*(conda|forge|python)\w*)\\lib\\)"
)
_LONGEST_LINE = 240
_LINES_BEFORE = 2
_LINES_AFTER = 1


@functools.lru_cache(maxsize=2048)
def origin_of(file: str) -> Origin:
    """Return whose code a file is: the user's, a library's, or the runtime's (Python, torch, Jupyter)."""
    if "/google/colab/" in file:  # its shell and kernel
        return "runtime"
    if packages := _INSTALLED.findall(file):
        return "runtime" if packages[-1] in _RUNTIME else "library"
    if file.startswith(("<frozen", "<string>")) or _ANOTHER_PYTHON.search(file):
        return "runtime"
    if os.path.normcase(file).startswith(_RUNTIME_FOLDERS):
        return "runtime"
    return "user"


def short_name(file: str) -> str:
    parts = re.split(r"[/\\]", file)
    return "/".join(parts[-2:]) if parts[-1] in ("__init__.py", "__main__.py") else parts[-1]


def _quoting(frame: Frame, lines: Sequence[str]) -> Frame:
    """Return the frame with its own line of `lines`, and with the lines around that if it is the user's."""
    source = lines[frame.line - 1].strip() if 0 < frame.line <= len(lines) else ""
    if not source or frame.origin != "user":
        return replace(frame, source=(source or frame.source)[:_LONGEST_LINE])
    nearby = range(max(1, frame.line - _LINES_BEFORE), min(len(lines), frame.line + _LINES_AFTER) + 1)
    written = [number for number in nearby if lines[number - 1].strip()]
    context = tuple(line.rstrip()[:_LONGEST_LINE] for line in lines[written[0] - 1 : written[-1]])
    return replace(frame, source=source[:_LONGEST_LINE], context=context, context_start=written[0])


class Sources:
    """Fills in frames. A cell's frame gets the number that its line has in the notebook."""

    def __init__(self, cells: KnownCells | None = None) -> None:
        self._cells = cells or StoredCells()
        self._files: dict[str, Cell | None] = {}

    def frame(self, frame: Frame, callers: Sequence[Frame] = ()) -> Frame:
        is_placed = frame.file in timed_code.MAGICS and frame.label not in ("", frame.file)
        if frame.context or is_placed:  # its line must not be moved twice
            return frame
        if frame.function.startswith("<cell line"):  # IPython 7's name for a cell's own code
            frame = replace(frame, function="<module>")
        if frame.file in timed_code.MAGICS and (timed := self._timed(frame, callers)):
            return timed
        if frame.file not in self._files:
            linecache.checkcache(frame.file)
            self._files[frame.file] = self._cells.find(frame.file)
        cell = self._files[frame.file]
        if cell is None:
            frame = replace(frame, origin=origin_of(frame.file), label=short_name(frame.file))
            return _quoting(frame, linecache.getlines(frame.file))
        frame = replace(frame, origin="user", label=cell.label)
        lines = cell_text.lines_of(cell.source)
        numbers = cell_text.compiled_numbers(lines, cell.skipped)
        if not 0 < frame.line <= len(numbers):
            return frame
        return _quoting(replace(frame, line=numbers[frame.line - 1]), lines)

    def _timed(self, frame: Frame, callers: Sequence[Frame]) -> Frame | None:
        """Place a frame of code under a magic such as %%time. If several cells fit, say what they share."""
        placed = []
        for block in timed_code.blocks_for(frame, callers, self._cells):
            own = replace(frame, origin="user", label=block.cell.label, line=block.number(frame.line))
            if frame.file == "<magic-timeit>" and frame.function == "inner":  # IPython's name for the body
                own = replace(own, function="<module>")
            placed.append(_quoting(own, cell_text.lines_of(block.cell.source)))
        if len({each.line for each in placed}) != 1:
            return None
        first = placed[0]
        if len({each.source for each in placed}) > 1:
            first = replace(first, source="")
        if len({each.context for each in placed}) > 1:
            first = replace(first, context=(), context_start=0)
        return replace(first, label=" or ".join(sorted({each.label for each in placed})))

    def frames(self, frames: Frames) -> Frames:
        filled: list[Frame] = []
        for frame in frames:
            filled.append(self.frame(frame, filled))
        return tuple(filled)

    def error(self, error: Error) -> Error:
        frames = self.frames(error.frames)
        cause = self.error(error.cause) if error.cause else None
        return replace(error, frames=frames, cause=cause)
