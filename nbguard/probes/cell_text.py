"""Match the lines that Python has compiled with the lines of a cell as the user wrote it.

IPython drops a cell's leading blank lines, joins a magic's continued lines, and turns magics into calls.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from nbguard.model.cell_change import MAGIC
from nbguard.record.flight import Cell

_NEWLINE = re.compile(r"\r\n|\r|\n")
_HEADER = re.compile(r"\s*%%(\w+)")
_ESCAPED = re.compile(r"\s*(\w[\w, .]*=\s*)?(!(?!=)|%[a-zA-Z])")
_CALL = re.compile(r"(.*?)get_ipython\(\)\.(system|getoutput|run_line_magic|run_cell_magic)(\(.*\))( +#.*)?")
TIMED = re.compile(r"%(time|timeit|prun)\b")


class KnownCells(Protocol):
    """The cells that a kernel has run."""

    @property
    def running(self) -> Cell | None: ...

    def timed(self) -> Iterable[Cell]:
        """Return those that may use the magic %time, %timeit or %prun."""

    def find(self, file: str) -> Cell | None:
        """Return the cell that has this file name in a stack."""


class StoredCells:
    """The cells of another process, or none."""

    def __init__(self, cells: Iterable[Cell] = (), running: str = "") -> None:
        """`running` is the file of the cell that runs."""
        self._cells = {cell.file: cell for cell in cells}
        self.running = self._cells.get(running)

    def timed(self) -> Iterable[Cell]:
        return [cell for cell in self._cells.values() if TIMED.search(cell.source)]

    def find(self, file: str) -> Cell | None:
        return self._cells.get(file)


class Header(NamedTuple):
    """A line such as `%%time` at the top of a cell."""

    magic: str
    line: int


@functools.lru_cache(maxsize=64)
def lines_of(source: str) -> tuple[str, ...]:
    return tuple(_NEWLINE.split(source))


def headers(lines: Sequence[str]) -> list[Header]:
    found = []
    for number, line in enumerate(lines, 1):
        if match := _HEADER.match(line):
            found.append(Header(match[1], number))
        elif line.strip():
            break
    return found


def captured_bodies(source: str) -> dict[int, str]:
    """Return the text that each `%%capture` runs as a cell of its own, by the line of that magic."""
    lines = source.removesuffix("\n").split("\n")
    captures = [header.line for header in headers(lines) if header.magic == "capture"]
    return {line: "\n".join(lines[line:]) + "\n" for line in captures}


@functools.lru_cache(maxsize=64)
def compiled_numbers(lines: tuple[str, ...], skipped: int) -> tuple[int, ...]:
    """Return the cell's number of each line that Python compiles, when IPython runs `lines[skipped:]`."""
    numbers: list[int] = []
    continued = False
    for number, line in enumerate(lines[skipped:], skipped + 1):
        if not continued and (numbers or line.strip()):
            numbers.append(number)
        continued = line.endswith("\\") and (continued or bool(_ESCAPED.match(line)))
    return tuple(numbers)


def as_written(compiled: str) -> str:
    """Turn the calls that IPython has made of magics back into magics."""
    return "\n".join(map(_line_as_written, lines_of(compiled)))


def _line_as_written(line: str) -> str:
    call = _CALL.fullmatch(line) if "get_ipython()." in line else None
    if call is None:
        return line
    before, method, arguments, comment = call.groups()
    with contextlib.suppress(SyntaxError, ValueError, TypeError):
        match method, ast.literal_eval(arguments):
            case "system" | "getoutput", str(command):
                return f"{before}!{command}"
            case "run_line_magic", (str(), str(flags)) if MAGIC in (comment or ""):
                return f"{MAGIC} {flags}".rstrip()
            case "run_line_magic", (str(name), str(rest)):
                return f"{before}%{name} {rest}".rstrip()
            case "run_cell_magic", (str(name), str(rest), str(body)):
                return f"%%{name} {rest}".rstrip() + "\n" + body
    return line
