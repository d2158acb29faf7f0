"""See each loss on its way to backward(), without ever waiting for a GPU."""

from __future__ import annotations

import collections
import sys
from collections.abc import Callable
from math import isfinite
from typing import Any

from nbguard.hooks import registry
from nbguard.hooks.installer import Installer
from nbguard.loader.tap import Tap

_PLAIN = ("Tensor", "TensorBase")  # another subclass may span processes, so that reading it is a collective
_IN_FLIGHT = 64
_KEPT = 6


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
            cell = self._cells.pop()
            event = torch.cuda.Event()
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
    def __init__(
        self, tap: Tap, see: Callable[[Any, bool], None], on_fault: Callable[[Exception], None]
    ) -> None:
        """`see` gets each loss, and whether it is about to be scaled. While `calm`, only unusual ones."""
        self._tap = tap
        self.calm = False
        self.recent: collections.deque[float] = collections.deque(maxlen=_KEPT)
        self._see: Callable[[Any, bool], None] | None = see
        self._on_fault = on_fault
        self._scaled = False
        self._hooks = Installer()

    def install(self) -> None:
        self._hooks.install(registry.BACKWARD, self._wrap_backward)
        self._hooks.install(registry.SCALE_LOSS, self._wrap_scale)

    def remove(self) -> None:
        self._see = None
        self.calm = False
        self._hooks.remove()

    def _fail(self, error: Exception) -> None:
        self._see = None
        self.calm = False
        self._on_fault(error)

    def _wrap_backward(self, stock: Any) -> Any:
        tensor = sys.modules["torch._tensor"].Tensor
        remember = self.recent.append
        tap = self._tap

        def backward(
            *args: Any, **kwargs: Any
        ) -> Any:  # runs at every step, so the usual case is written out
            __tracebackhide__ = True
            loss: Any = args[0] if args else None
            try:
                if (
                    self.calm
                    and type(loss) is tensor
                    and loss.is_cpu
                    and not loss.ndim
                    and isfinite(value := loss.item())
                ):
                    remember(value)
                    tap.steps += 1
                elif self._scaled:
                    self._scaled = False
                elif self._see and type(loss).__name__ in _PLAIN:
                    self._see(loss, False)
            except Exception as error:
                self._fail(error)
            result = stock(*args, **kwargs)
            if tap.after_backward:
                tap.after_backward(loss)
            return result

        return _hide_from_the_compiler(backward)

    def _wrap_scale(self, stock: Any) -> Any:
        see = _hide_from_the_compiler(lambda loss, scaled: self._see and self._see(loss, scaled))

        def scale(scaler: Any, outputs: Any) -> Any:
            __tracebackhide__ = True
            compiling = getattr(getattr(sys.modules["torch"], "compiler", None), "is_compiling", bool)()
            if self._see and not compiling and scaler.is_enabled() and type(outputs).__name__ in _PLAIN:
                self._scaled = True
                try:
                    see(outputs, True)
                except Exception as error:
                    self._fail(error)
                self.calm = False  # the scaled loss that follows is not to be counted
            return stock(scaler, outputs)

        return scale
