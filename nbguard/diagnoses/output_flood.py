"""output-flood: the cell sends output faster than the page can show it."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from nbguard.diagnoses.core import cell_fixes, wording
from nbguard.diagnoses.core.diagnosis import Diagnosis
from nbguard.model.code import Frame, own_frame
from nbguard.model.evidence import Evidence
from nbguard.model.report import Finding, Fix
from nbguard.model.units import duration, size
from nbguard.model.usage import Flood

_REDRAWING = ("set_postfix", "set_postfix_str", "set_description", "set_description_str")  # tqdm's methods
_LESS_OFTEN = "for example once in each epoch, or only if step % 100 == 0"


def _watch(evidence: Evidence) -> Iterator[Finding]:
    flood = evidence.usage.flood
    if flood is None:
        return
    line = own_frame(flood.frames)
    lines = []
    if line:
        lines.append(f"The line that sends the most is {line.quoted}")
    elif flood.from_children:
        lines.append("It comes from a worker or another child process")
    lines.append(f"Seen for {duration(flood.seconds)}")
    yield Finding(
        "output-flood",
        "note",
        f"The cell {_doing(flood)}, which can freeze the page",
        tuple(lines),
        (_fix(flood, line, evidence.cell),),
        "The browser must draw all of this output. The page can stop responding while the kernel runs on.",
        excerpt=wording.excerpt(flood.frames),
    )


def _doing(flood: Flood) -> str:
    if flood.unit == "lines":
        return f"prints {flood.rate:,.0f} lines a second"
    if flood.unit == "displays":
        return f"adds {flood.rate:,.0f} outputs a second"
    if flood.unit == "bytes":
        return f"prints {size(flood.rate)} a second"
    return f"updates its output {flood.rate:,.0f} times a second"


def _fix(flood: Flood, line: Frame | None, cell: str) -> Fix:
    in_tqdm = [frame.function for frame in flood.frames if frame.module.partition(".")[0] == "tqdm"]
    if line and line.source.startswith("!"):
        return Fix("Send the command's output to a file. Add this to its line: > output.log 2>&1")
    if line and in_tqdm and in_tqdm[0] in _REDRAWING:
        return _without_redrawing(line, in_tqdm[0], cell)
    if "__init__" in in_tqdm or "close" in in_tqdm:
        return Fix("Make one progress bar for the outer loop, and not a new one for each short inner loop")
    if in_tqdm and "write" not in in_tqdm:
        return Fix("Redraw the bar less often: give tqdm mininterval=1, and do not call refresh()")
    if flood.from_children:
        return Fix("Remove the print from the code that the workers run, such as the dataset's __getitem__")
    if flood.unit == "bytes":
        return Fix("Print less: show a tensor's shape or mean, or write the whole text to a file")
    if flood.unit == "lines":
        return Fix(f"Print less often: {_LESS_OFTEN}")
    return Fix(f"Show it less often: {_LESS_OFTEN}")


def _without_redrawing(line: Frame, method: str, cell: str) -> Fix:
    summary = f"Give {method}() refresh=False. The bar then shows the new text at its own pace"
    edited = _with_refresh_off(line.source, method)
    if not edited:
        return Fix(summary)
    return cell_fixes.with_line(Fix(summary, wording.edit(line, edited)), cell, line.source, edited)


def _with_refresh_off(source: str, method: str) -> str:
    """Return the line with `refresh=False` added, or "" unless it is only a plain call of that method."""
    try:
        call = ast.parse(source, mode="eval").body
    except (SyntaxError, ValueError):
        return ""
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute) and call.func.attr == method):
        return ""
    if len(call.args) > 1 or any(keyword.arg == "refresh" for keyword in call.keywords):
        return ""
    arguments = [*call.args, *call.keywords]
    if not arguments or any(isinstance(argument, ast.GeneratorExp) for argument in arguments):
        return ""
    text = source.encode()  # ast counts columns in bytes
    bracket = (call.end_col_offset or 0) - 1
    return f"{text[:bracket].decode().rstrip(', ')}, refresh=False{text[bracket:].decode()}"


OUTPUT_FLOOD = Diagnosis(
    "output-flood",
    priority=383,
    section="Kernel",
    manual="""A note: for about 5 s, the cell has sent output faster than a page can show it. That is 200
    updates or 500 kB of text a second, 50 lines a second once 5,000 are on the page, or 5 new pictures or
    other outputs a second once there are 500. The page can freeze while the kernel runs on. It names the
    line, unless the output comes from another process. Print less often, or give tqdm's `set_postfix`
    `refresh=False`.""",
    watch=_watch,
)
