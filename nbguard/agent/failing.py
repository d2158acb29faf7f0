"""What an exception's frames show of the sample that raised it. This runs where it was raised."""

from __future__ import annotations

import contextlib
import io
import itertools
import linecache
import operator
import os
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from nbguard.agent import shapes
from nbguard.agent.frames import locals_of
from nbguard.agent.objects import attributes, is_a
from nbguard.hooks import registry
from nbguard.hooks.installer import install_for_good

NOTE = "nbguard_raised"  # on torch's wrapper of a worker's exception
_LOOPS = ("torch.utils.data._utils.fetch", "torch.utils.data.dataset")
_CODE = (".py", ".pyc", ".so", ".pyd", ".dll")
_MOST = 4096


def as_path(value: Any) -> str:
    if isinstance(value, io.IOBase) and type(value).__module__ == "_io":
        value = getattr(value, "name", "")
    elif is_a(value, "PIL", "Image"):
        value = attributes(value).get("filename", "")
    elif is_a(value, "pathlib", "PurePath") or is_a(value, "numpy", "str_"):
        value = str(value)
    return value if type(value) is str and 0 < len(value) < 1024 and not value.endswith(_CODE) else ""


def file_in(error: BaseException, frames: list[FrameType]) -> str:
    """The one that the error names, or else the one that the innermost of those frames has."""
    if isinstance(error, OSError) and (named := as_path(error.filename)):
        return named
    scopes = (locals_of(frame) for frame in reversed(frames) if frame.f_code.co_name != "<module>")
    paths = (as_path(value) for scope in scopes for value in scope.values())
    return next((path for path in paths if path and os.path.isfile(path)), "")


def examine(error: BaseException) -> dict[str, Any] | None:
    """Plain values, or None if the error did not come of fetching a batch."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    fetch = next(
        (f for f in frames if (f.f_globals.get("__name__"), f.f_code.co_name) == (_LOOPS[0], "fetch")), None
    )
    if fetch is None:
        return None
    inside = frames[frames.index(fetch) :]
    variables = locals_of(fetch)
    asked = variables["possibly_batched_index"]
    fetcher = variables["self"]
    batch: list[int] = []
    with contextlib.suppress(TypeError):  # an iterable's, or keys that are no numbers
        batch = [operator.index(each) for each in (asked if fetcher.auto_collation else [asked])][:_MOST]
    data = variables.get("data")
    line = linecache.getline(fetch.f_code.co_filename, fetch.f_lineno)
    if "collate_fn" in line:
        odd, varies = (
            shapes.odd_ones(list(map(shapes.forms, data))) if type(data) is list and data else ({}, "")
        )
        differs = {batch[at]: how for at, how in odd.items() if at < len(batch)}
        return {"stage": "collate", "batch": batch, "odd": differs, "varies": varies}
    return {
        "stage": "load",
        "batch": batch,
        "odd": _in_hand(inside, batch),
        "file": file_in(error, inside[1:]),
    }


def _in_hand(frames: list[FrameType], batch: list[int]) -> dict[int, str]:
    """From torch's own loop. That of a Subset below a Subset is over other numbers."""
    loops = list(itertools.takewhile(lambda frame: frame.f_globals.get("__name__") in _LOOPS, frames))
    if len(batch) == 1 or sum(frame.f_code.co_name == "__getitems__" for frame in loops) > 1:
        return dict.fromkeys(batch, "") if len(batch) == 1 else {}
    found = [locals_of(frame).get("idx") for frame in loops if frame.f_code.co_name != "__getitem__"]
    return {index: "" for index in batch if index in found}


def note_on_wrappers(position: Callable[[], int]) -> None:
    """In a worker. The note travels beside the exception, which stays as it is."""

    def wrap(stock: Any) -> Any:
        def __init__(wrapper: Any, *args: Any, **kwargs: Any) -> None:
            stock(wrapper, *args, **kwargs)
            with contextlib.suppress(Exception):
                if (error := sys.exc_info()[1]) and (note := examine(error)):
                    if note["stage"] == "load" and 0 < (at := position()) <= len(note["batch"]):
                        note["odd"] = {note["batch"][at - 1]: ""}
                    install_for_good(registry.WORKER_EXCEPTION_NOTE, wrapper, NOTE, note)

        return __init__

    install_for_good(registry.WORKER_EXCEPTION, wrap)
