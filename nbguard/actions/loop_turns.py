"""Find the moment at which the loop around a backward() begins its next iteration, or *turn*.

It works for any loop, in a library too, and costs nothing until it is asked for. A frame that has called
backward() is at its next turn when it comes to an instruction before that call.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from nbguard.hooks import registry
from nbguard.hooks.installer import Installer
from nbguard.hooks.tracing import Tracer, ignore_call
from nbguard.loader.losses import hide_from_the_compiler
from nbguard.probes.sources import origin_of


class NextTurn:
    """Only the training's thread may use this."""

    def __init__(self, at_the_turn: Callable[[], None]) -> None:
        self._at_the_turn = at_the_turn
        self._hooks = Installer()

    @property
    def is_possible(self) -> bool:
        """Whether the thread can be traced. A debugger or a coverage tool may be doing so already."""
        return sys.gettrace() in (None, ignore_call)

    def watch(self) -> None:
        """Call `at_the_turn` once, at the next turn of the loop that the caller is in."""
        self.cancel()
        hide_from_the_compiler(ignore_call)
        tracers = {frame: self._tracer(frame.f_lasti) for frame in _frames_that_may_loop()}
        self._hooks.install(registry.NEXT_TURN, tracers)

    def cancel(self) -> None:
        self._hooks.remove()

    def _tracer(self, call_offset: int) -> Tracer:
        def trace(frame: FrameType, event: str, argument: Any) -> None:
            __tracebackhide__ = True
            if event == "line" and frame.f_lasti < call_offset and self._hooks:
                self.cancel()
                self._at_the_turn()

        hide_from_the_compiler(trace)
        return trace


def _frames_that_may_loop() -> list[FrameType]:
    """Return this thread's frames of the user's code, and those of the libraries that it has called."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    origins = [origin_of(frame.f_code.co_filename) for frame in frames]
    while "user" in origins and origins[-1] != "user":
        origins.pop()
    return [frame for frame, origin in zip(frames, origins, strict=False) if origin != "runtime"]
