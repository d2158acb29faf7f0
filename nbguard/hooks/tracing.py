"""Trace the lines of a few running frames, and of no others."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from nbguard.hooks.hook import Change, Hook

Tracer = Callable[[FrameType, str, Any], Any]


def ignore_call(frame: FrameType, event: str, argument: Any) -> None:
    """Leave a function that has just been called untraced."""


class LineTracers(Hook[[dict[FrameType, Tracer]]]):
    """Give each of these frames its trace function. Only their own thread can install or remove this."""

    def change(self, tracers: dict[FrameType, Tracer]) -> Change:
        ours = list(tracers.values())

        def apply() -> None:
            while tracers:  # a frame that stayed in it would keep its variables alive
                frame, tracer = tracers.popitem()
                frame.f_trace = tracer
            sys.settrace(ignore_call)

        def undo() -> None:
            if sys.gettrace() is ignore_call:
                sys.settrace(None)
            for frame, _ in traceback.walk_stack(sys._getframe()):
                if frame.f_trace in ours:
                    frame.f_trace = None

        return Change(apply, undo)
