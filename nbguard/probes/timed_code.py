"""Find the cell and line of code that ran under `%time`, `%timeit` or `%prun`, or their cell forms.

Each of these compiles its code under one file name for all cells, and keeps no source. So a frame is placed
by its callers, and by which cells have such a function at such a line.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nbguard.model.code import Frame
from nbguard.probes import cell_text
from nbguard.probes.cell_text import KnownCells
from nbguard.record.flight import Cell

MAGICS = {"<timed exec>": "time", "<timed eval>": "time", "<magic-timeit>": "timeit", "<string>": "prun"}
_LINE_MAGIC = re.compile(r"\s*(?:\w[\w, .]*=\s*)?%(time|timeit|prun)\s")
_TIMEIT_OPTIONS = re.compile(r"\s*%%timeit(\s+-[tcqo]*([nrpv]\s*\w+)?)*\s*")
_DEFINITION = re.compile(r"(\s*)(?:async\s+)?(?:def|class)\s+(\w+)")
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>")
# Dataclasses and named tuples have such functions, which are compiled as "<string>" too.
_GENERATED = re.compile(r"<.*>|__(init|new|repr|eq|hash|[lg][te]|setattr|delattr|create_fn)__")


class Block(NamedTuple):
    """The code that one magic runs."""

    cell: Cell
    magic: str
    line: int  # of the magic in its cell
    numbers: tuple[int, ...]  # the cell's number of each compiled line

    def number(self, line: int) -> int:
        """Return the cell's number of a compiled line, or 0 if the block has no such line."""
        return self.numbers[line - 1] if 0 < line <= len(self.numbers) else 0

    def text(self, line: int) -> str:
        number = self.number(line)
        return cell_text.lines_of(self.cell.source)[number - 1] if number else ""


def blocks_of(cell: Cell) -> Iterator[Block]:
    lines = cell_text.lines_of(cell.source)
    for magic, line in cell_text.headers(lines):
        if magic in MAGICS.values():
            numbers = cell_text.compiled_numbers(lines, line)
            if magic == "prun":  # its own line is the first of its code
                numbers = _profiled_numbers(lines, line)
            yield Block(cell, magic, line, numbers)
    for line, text in enumerate(lines, 1):
        if match := _LINE_MAGIC.match(text):
            yield Block(cell, match[1], line, (line,))


def _profiled_numbers(lines: tuple[str, ...], line: int) -> tuple[int, ...]:
    has_statement = not re.fullmatch(r"\s*%%prun(\s+-[rq]*([DlsT]\s*\S+)?)*\s*", lines[line - 1])
    return cell_text.compiled_numbers(lines, line - 1 if has_statement else line)


def blocks_for(frame: Frame, callers: Sequence[Frame], cells: KnownCells) -> list[Block]:
    """Return each block that the frame may be in. `callers` are filled in already, outermost first."""
    magic = MAGICS[frame.file]
    is_top_level = frame.function == ("inner" if magic == "timeit" else "<module>")
    if magic == "prun":
        is_top_level = is_top_level and bool(callers) and callers[-1].function == "runctx"
        if not is_top_level and _GENERATED.fullmatch(frame.function):
            return []
    known = {(cell.label, cell.source): cell for cell in cells.timed()}.values()
    blocks = [block for cell in known for block in blocks_of(cell) if block.magic == magic]
    blocks = [block for block in blocks if block.number(frame.line)]
    if is_top_level:
        started = _started_by(blocks, callers, cells.running)
        return [block for block in started if not _may_be_setup(block, frame.line)]
    if frame.function in _COMPREHENSIONS and callers and callers[-1].file == frame.file:
        parent = callers[-1]
        blocks = [block for block in blocks if block.cell.label == parent.label]
        return [block for block in blocks if block.line == parent.line or parent.line in block.numbers]
    blocks = [block for block in blocks if _has_function(block, frame)]
    return _called_by_name(blocks, frame.function, callers, cells) or blocks


def _started_by(blocks: list[Block], callers: Sequence[Frame], running: Cell | None) -> list[Block]:
    """Return the block of the magic on the user's last line. With no such line, it is the running cell's."""
    caller = next((each for each in reversed(callers) if each.origin == "user"), None)
    if caller is None:
        return [block for block in blocks if running and block.cell.source == running.source]
    called = [block for block in blocks if (block.cell.label, block.line) == (caller.label, caller.line)]
    return [block for block in called if _magic_line(block).strip().startswith(caller.source)]


def _magic_line(block: Block) -> str:
    return cell_text.lines_of(block.cell.source)[block.line - 1]


def _may_be_setup(block: Block, line: int) -> bool:
    """Return whether this may be the statement on a `%%timeit` line, which is compiled as line 1 too."""
    header = _magic_line(block)
    return line == 1 and header.lstrip().startswith("%%timeit") and not _TIMEIT_OPTIONS.fullmatch(header)


def _has_function(block: Block, frame: Frame) -> bool:
    if frame.function.startswith("<"):
        word = "lambda" if frame.function == "<lambda>" else "for"
        return any(word in block.text(line) for line in range(1, len(block.numbers) + 1))
    return bool(block.text(frame.line).strip()) and frame.function in _definitions_around(block, frame.line)


def _definitions_around(block: Block, line: int) -> list[str]:
    """Return the names of the functions and classes that hold a line, judged by indentation."""
    names = []
    text = block.text(line)
    depth = len(text) - len(text.lstrip())
    if own := _DEFINITION.match(text):
        names.append(own[2])
    for earlier in range(line - 1, 0, -1):
        match = _DEFINITION.match(block.text(earlier))
        if match and len(match[1]) < depth:
            names.append(match[2])
            depth = len(match[1])
    return names


def _called_by_name(
    blocks: list[Block], function: str, callers: Sequence[Frame], cells: KnownCells
) -> list[Block]:
    """Return the newest block, if the caller names a global function that this block is known to have set."""
    if not (blocks and callers and re.search(rf"(?<![\w.]){re.escape(function)}\(", callers[-1].source)):
        return []
    defines = re.compile(rf"^def {re.escape(function)}\(", re.MULTILINE)
    defining = [cell for cell in cells.timed() if defines.search(cell.source)]
    if callers[-1].origin != "user" or not defining:
        return []
    newest = max(defining, key=lambda cell: cell.number)
    lines = cell_text.lines_of(newest.source)
    at = max(number for number, line in enumerate(lines, 1) if defines.match(line))
    is_past_it = any(
        (each.label, each.function) == (newest.label, "<module>") and each.line > at for each in callers
    )
    if not (newest.finished or is_past_it):
        return []
    return [block for block in blocks if block.cell.source == newest.source][:1]
