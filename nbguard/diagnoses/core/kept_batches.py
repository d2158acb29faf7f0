"""Describe a variable that keeps the tensors which workers sent (a `Holder`), and how to fix it.

Each such tensor takes an open file and shared memory, so it can be the cause of several limits.
"""

from __future__ import annotations

import re

from nbguard.diagnoses.core import (
    cell_fixes,
    wording,
)
from nbguard.model.code import Frames
from nbguard.model.evidence import Holder
from nbguard.model.report import Fix
from nbguard.model.units import counted

# A line that adds to a container: `kept.append(value)`, or `kept[key] = right`.
_ADDS = re.compile(
    r"(?P<call>.*\.(?:append|extend|add)\()(?P<value>.+)(?P<end>\))|(?P<left>.*?\]\s*=\s*)(?P<right>.+)"
)


def lines(holders: tuple[Holder, ...]) -> list[str]:
    said = []
    for holder in holders:
        scope = f", in {holder.function}()," if holder.function else ""
        said.append(f"{holder.path}{scope} keeps {counted(holder.tensors, 'tensor')} that came from workers")
        if holder.line:
            said.append(f"It grows at {holder.line.quoted}")
    return said


def where_it_grows(holders: tuple[Holder, ...]) -> Frames:
    """Return the line that adds to the first holder, if it is known."""
    return (holders[0].line,) if holders and holders[0].line else ()


def _copied(holder: Holder) -> str:
    """Return the line that adds to the holder, changed to keep a copy.

    Return "" if it has an unknown form.
    """
    if holder.line is None:
        return ""
    match = _ADDS.fullmatch(holder.line.source.partition("  #")[0].strip())
    if match is None:
        return ""
    value = match["value"] or match["right"]
    if ".numpy()" in value:
        value = value.replace(".numpy()", ".clone().numpy()")
    elif holder.item == "tensor" and re.fullmatch(r"[\w.\[\]'\"(), :]+", value) and value[0] not in "([":
        value += ".clone()"
    else:
        value = f"copy.deepcopy({value})"
    return f"{match['call']}{value})" if match["call"] else f"{match['left']}{value}"


def clone_fix(holders: tuple[Holder, ...], cell: str) -> Fix:
    changes = {}
    for holder in holders:
        new = _copied(holder)
        if holder.line and new:
            changes[holder.line] = new
    code = [wording.edit(line, new) for line, new in changes.items()]
    needs_import = "deepcopy" in "".join(code)
    if needs_import:
        code.insert(0, "import copy  # deepcopy calls .clone() on each tensor inside")
    summary = "Keep a copy of what you need from each batch, with .clone(), not the batch itself"
    fix = Fix(summary, "\n\n".join(code))
    if needs_import or len(changes) != 1:
        return fix
    line, new = changes.popitem()
    return cell_fixes.with_line(fix, cell, line.source, new)
