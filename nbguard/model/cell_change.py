"""What a fix changes in the guarded cell. The rest of the cell stays exactly as the user wrote it.

A change is stored with its fix, so that the Lab extension can apply it to a cell that has been edited since.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

MAGIC = "%%guarded_train"
# One word of a magic's line, with its quotes. shlex would eat the backslashes of Windows.
WORD = re.compile(r"""(?:[^\s"']|"[^"]*"|'[^']*'|["'])+""")
# Web pages and word processors turn two hyphens into a dash.
DASH = re.compile("^[\N{EN DASH}\N{EM DASH}]")

_STARTS = ("--checkpoint", "--resume", "--resume-from")
_OBSERVING = ("--observe", "--no-observe")
_RECOVERING = ("--recover", "--no-recover")
# For a flag, the others that it cannot go with.
_RIVALS = {
    "--checkpoint": _STARTS,
    "--resume": _STARTS,
    "--resume-from": _STARTS,
    "--observe": (*_OBSERVING, "--recover"),
    "--no-observe": _OBSERVING,
    "--recover": (*_RECOVERING, "--observe"),
    "--no-recover": _RECOVERING,
}


@dataclass(frozen=True)
class CellChange:
    flags: str = ""  # to put on the %%guarded_train line, as they are typed
    drops: tuple[str, ...] = ()  # the names of the flags that must leave that line
    old: str = ""  # a line of code, without its indentation
    new: str = ""  # what takes its place

    @classmethod
    def of_flags(cls, flags: str) -> CellChange:
        """Return the change that sets these flags, and drops those that cannot go with them."""
        drops: list[str] = []
        for name in filter(None, map(_flag_name, WORD.findall(flags))):
            drops += _RIVALS.get(name, (name,))
        return cls(flags, tuple(drops))

    def apply(self, cell: str) -> str:
        """Return the changed cell, which is always guarded. Return "" if the line to change is not in it."""
        lines = cell.split("\n")
        if self.old:
            if not any(line.strip() == self.old for line in lines):
                return ""
            lines = [self._edited(line) for line in lines]
        at = _index_of_magic(lines)
        if at is None:
            at = 0
            lines.insert(0, MAGIC)
        if self.flags:
            lines[at] = self._with_flags(lines[at])
        return "\n".join(lines)

    def magic_line(self, cell: str) -> str:
        """Return the `%%guarded_train` line of the cell, with the changed flags."""
        lines = cell.split("\n")
        at = _index_of_magic(lines)
        return self._with_flags(MAGIC if at is None else lines[at]).strip()

    def _edited(self, line: str) -> str:
        return line.replace(self.old, self.new, 1) if line.strip() == self.old else line

    def _with_flags(self, line: str) -> str:
        """Put the new flags where the first dropped one was, or else after the others."""
        indent, _, rest = line.partition(MAGIC)
        words = []
        comment = ""
        is_dropped = False
        is_placed = False
        for word in WORD.finditer(rest):
            if word[0].startswith("#"):
                comment = f"  {rest[word.start() :]}"
                break
            if name := _flag_name(word[0]):  # any other word is the value of the flag before it
                is_dropped = name in self.drops
            if not is_dropped:
                words.append(word[0])
            elif not is_placed:
                words.append(self.flags)
                is_placed = True
        if not is_placed:
            words.append(self.flags)
        return f"{indent}{MAGIC} {' '.join(words)}{comment}"


def _flag_name(word: str) -> str:
    """Return "--workers" for "--workers" and "--workers=2", and "" for a word that is no flag."""
    name, _, _ = DASH.sub("--", word).partition("=")
    return name if name.startswith("--") else ""


def _index_of_magic(lines: list[str]) -> int | None:
    """Find the `%%guarded_train` line. Only blank lines and other cell magics can be above it."""
    for index, line in enumerate(lines):
        words = line.removeprefix("\ufeff").split()
        if words and words[0] == MAGIC:
            return index
        if words and not words[0].startswith("%%"):
            break
    return None
