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

# Only these classes of tensor are read. Another may span processes, so that reading it is a collective.
_PLAIN = ("Tensor", "TensorBase")
_IN_FLIGHT = 64  # the most copies from the GPU that may be under way


class LateReader:
    """Reads a CUDA scalar through pinned memory, once an event says that the copy is done."""

    def __init__(self) -> None:
        self._pending: collections.deque[tuple[Any, Any, Callable[[float], None]]] = collections.deque()
        self._cells: list[Any] = []

    def ask(self, scalar: Any, then: Callable[[float], None]) -> None:
        """Have `then` called with the scalar's value: now on a CPU, or by a later `collect` on a GPU."""
        torch = sys.modules["torch"]
        if scalar.is_cpu:
            then(scalar.item())
            return
        if not scalar.is_cuda or len(self._pending) >= _IN_FLIGHT:
            return
        if torch.cuda.is_current_stream_capturing():
            return
        if not (self._cells or self._pending):
            self._cells = list(torch.empty(_IN_FLIGHT, dtype=torch.float32, device="cpu", pin_memory=True))
        cell = self._cells.pop()
        event = torch.cuda.Event()
        cell.copy_(scalar.detach().reshape(()).float(), non_blocking=True)
        event.record(torch.cuda.current_stream(scalar.device))
        self._pending.append((cell, event, then))

    def collect(self) -> None:
        """Hand over, in order, the values whose copies are done."""
        while self._pending and not sys.modules["torch"].cuda.is_current_stream_capturing():
            _, event, _ = self._pending[0]
            if not event.query():
                return
            cell, _, then = self._pending.popleft()
            self._cells.append(cell)
            then(cell.item())


def hide_from_the_compiler(function: Any) -> Any:
    """Keep torch.compile from tracing this function and all that it calls. Return the function."""
    frames = getattr(getattr(sys.modules.get("torch._C"), "_dynamo", None), "eval_frame", None)
    if frames and hasattr(frames, "set_code_exec_strategy"):
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        frames.set_code_exec_strategy(function.__code__, strategy)
    elif frames:
        frames.skip_code(function.__code__)
    return function


class LossTap:
    """Wraps `backward()` and `GradScaler.scale`, to see each loss.

    `see` is given each loss, and whether it is about to be scaled. While `calm` is set, a finite scalar on
    the CPU is only counted, and added to `recent`.
    """

    def __init__(
        self, tap: Tap, see: Callable[[Any, bool], None], on_fault: Callable[[Exception], None]
    ) -> None:
        self._tap = tap
        self.calm = False
        self.recent = tap.losses
        self._see: Callable[[Any, bool], None] | None = see
        self._on_fault = on_fault
        self._scaled = False  # the next loss has been seen already, before it was scaled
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

        # This runs at every step, so the usual case is written out.
        def backward(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if tap.before_backward:
                tap.before_backward()
            tap.optimizer_steps_at_backward = tap.optimizer_steps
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
            if tap.on_backward:
                tap.on_backward()
            if tap.after_backward:
                tap.after_backward(loss)
            if tap.check_limits:
                tap.check_limits()
            return result

        return hide_from_the_compiler(backward)

    def _wrap_scale(self, stock: Any) -> Any:
        def show(loss: Any) -> None:
            if self._see:
                self._see(loss, True)

        hide_from_the_compiler(show)

        def scale(scaler: Any, outputs: Any) -> Any:
            __tracebackhide__ = True
            compiling = getattr(getattr(sys.modules["torch"], "compiler", None), "is_compiling", bool)()
            if self._see and not compiling and scaler.is_enabled() and type(outputs).__name__ in _PLAIN:
                self._scaled = True
                try:
                    show(outputs)
                except Exception as error:
                    self._fail(error)
                self.calm = False  # the scaled loss that follows is not to be counted
            return stock(scaler, outputs)

        return scale
