"""See each loss on its way to backward(), without ever waiting for a GPU."""

from __future__ import annotations

import collections
import os
import sys
from collections.abc import Callable
from typing import Any

from nbguard.loader.patches import Patches, Places
from nbguard.log import logger

_PLACES: Places = {
    "torch.autograd": (("", "backward", "backward"),),
    "torch.amp.grad_scaler": (("GradScaler", "scale", "scale"),),
    "torch.cuda.amp.grad_scaler": (("GradScaler", "scale", "scale"),),  # its home before torch 2.3
}
_IN_FLIGHT = 64


class LateReader:
    """Reads a CUDA scalar through pinned memory, once an event says that the copy is done."""

    def __init__(self) -> None:
        self._pending: collections.deque[tuple[Any, Any, Callable[[float], None]]] = collections.deque()
        self._cells: list[Any] = []

    def ask(self, scalar: Any, then: Callable[[float], None]) -> None:
        torch = sys.modules["torch"]
        if scalar.is_cpu:
            then(scalar.item())
        elif (
            scalar.is_cuda
            and len(self._pending) < _IN_FLIGHT
            and not torch.cuda.is_current_stream_capturing()
        ):
            if not (self._cells or self._pending):
                self._cells = list(
                    torch.empty(_IN_FLIGHT, dtype=torch.float32, device="cpu", pin_memory=True)
                )
            cell, event = self._cells.pop(), torch.cuda.Event()
            cell.copy_(scalar.detach().reshape(()).float(), non_blocking=True)
            event.record(torch.cuda.current_stream(scalar.device))
            self._pending.append((cell, event, then))

    def collect(self) -> None:
        while (
            self._pending
            and not sys.modules["torch"].cuda.is_current_stream_capturing()
            and self._pending[0][1].query()
        ):
            cell, _, then = self._pending.popleft()
            self._cells.append(cell)
            then(cell.item())


def _hide_from_the_compiler(function: Any) -> Any:
    """Under torch.compile, this frame and all that it calls would be traced."""
    frames = getattr(getattr(sys.modules.get("torch._C"), "_dynamo", None), "eval_frame", None)
    if frames and hasattr(frames, "set_code_exec_strategy"):
        frames.set_code_exec_strategy(
            function.__code__, frames._FrameExecStrategy(*[frames._FrameAction.SKIP] * 2)
        )
    elif frames:
        frames.skip_code(function.__code__)
    return function


class LossTap:
    def __init__(self, see: Callable[[Any, bool], None], on_fault: Callable[[Exception], None]) -> None:
        """`see` is given each loss, and whether it is about to be scaled."""
        self._see: Callable[[Any, bool], None] | None = see
        self._on_fault, self._scaled, self._pid = on_fault, False, os.getpid()
        wrappers = {"backward": self._wrap_backward, "scale": self._wrap_scale}
        self._patches = Patches(_PLACES, wrappers, lambda error: logger.debug("No loss tap: %r", error))

    def install(self) -> None:
        self._patches.install()

    def remove(self) -> None:
        self._see = None  # a wrapper that someone has wrapped in turn stays
        self._patches.remove()

    def _look(self, loss: Any, scaled: bool) -> None:
        # A subclass may be spread over several processes, where reading it is a collective.
        plain = type(loss).__name__ in ("Tensor", "TensorBase")
        if self._see and plain and os.getpid() == self._pid:
            try:
                if loss.numel() == 1:
                    self._see(loss, scaled)
            except Exception as error:
                self._see = None
                self._on_fault(error)

    def _wrap_backward(self, stock: Any) -> Any:
        look = _hide_from_the_compiler(LossTap._look)

        def backward(tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if not self._scaled and grad_tensors is None:
                look(self, tensors, False)
            self._scaled = False
            return stock(tensors, grad_tensors, *args, **kwargs)

        return _hide_from_the_compiler(backward)

    def _wrap_scale(self, stock: Any) -> Any:
        def scale(scaler: Any, outputs: Any) -> Any:
            __tracebackhide__ = True
            compiling = getattr(getattr(sys.modules["torch"], "compiler", None), "is_compiling", bool)()
            if not compiling and getattr(scaler, "_enabled", False):
                self._look(outputs, True)
                self._scaled = True
            return stock(scaler, outputs)

        return scale
