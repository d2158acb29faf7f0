"""Find the error of a cell whose magic has run the code itself, and has not passed the error on.

`%%capture`, `%run` and `%%time --no-raise-error` do so, and before IPython 8 any `%%time` does. IPython
then takes the cell for a success.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

_RUN = re.compile(r"^[ \t]*%(?:run|time)\b", re.MULTILINE)
_TIMED = re.compile(r"\s*(%%.*\n\s*)*%%time\b")
_GOES_ON = re.compile(r"\s*(%%.*\n\s*)*%%time\s+--no-r")
_CATCHERS = ("safe_execfile", "safe_execfile_ipy", "safe_run_module", "time")  # functions of IPython's


@dataclass
class RunningCell:
    source: str
    is_a_body: bool = False  # it is the rest of the cell around it, whose magic runs it as a cell
    error_of_body: BaseException | None = None
    timer: FrameType | None = None  # of its `%%time --no-raise-error`
    earlier_error: object = None  # the last that IPython had shown when this cell began

    @classmethod
    def begin(cls, source: str, outer: RunningCell | None) -> RunningCell:
        cell = cls(source)
        if outer and outer.source.lstrip().startswith("%%"):
            above, body, below = outer.source.rpartition(source.strip() or outer.source)
            only_magics = all(line.startswith("%%") for line in map(str.strip, above.splitlines()) if line)
            cell.is_a_body = bool(body) and only_magics and not below.strip()
        if _ends_in_a_magic(source):
            cell.earlier_error = _mark_of(getattr(sys, "last_value", None))
        return cell

    def note_compiling(self, frame: FrameType | None) -> None:
        """Keep the frame of `%%time --no-raise-error`, if it is the one that compiles code now."""
        if self.timer or not _GOES_ON.match(self.source):
            return
        while frame and frame.f_globals.get("__name__") != "IPython.core.magics.execution":
            frame = frame.f_back
        if frame and frame.f_code.co_name == "time":
            self.timer = frame

    def swallowed_error(self) -> BaseException | None:
        """Return the error that ended the cell's code. Call this when the cell has ended without one."""
        if self.error_of_body:
            return self.error_of_body
        if self.timer:
            caught = self.timer.f_locals.get("captured_exception")
            return caught if isinstance(caught, BaseException) else None
        shown = getattr(sys, "last_value", None)
        if self.earlier_error is None or shown is None or _mark_of(shown) == self.earlier_error:
            return None
        traceback = shown.__traceback__
        return shown if traceback and traceback.tb_frame.f_code.co_name in _CATCHERS else None


def _mark_of(error: BaseException | None) -> object:
    """Return a value that tells one error from the next, and does not keep it alive."""
    return id(error), id(getattr(error, "__traceback__", None))


def _ends_in_a_magic(source: str) -> bool:
    """Return whether an error that %run or %time catches is the cell's end, since no code follows it."""
    count = len(_RUN.findall(source))
    if count != 1:
        return count == 0 and bool(_TIMED.match(source))
    lines = [line for line in source.replace("\\\n", "").splitlines() if line.strip()]
    code = [line for line in lines if not line.lstrip().startswith("#")]
    return code[-1].startswith("%") and bool(_RUN.match(code[-1]))


class CompileWatcher:
    """An AST transformer that changes nothing. It is the only call that %%time makes to an extension."""

    def __init__(self, running: Callable[[], list[RunningCell]]) -> None:
        self._running = running

    def visit(self, tree: Any) -> Any:
        for cell in self._running()[-1:]:
            cell.note_compiling(sys._getframe(1))
        return tree
