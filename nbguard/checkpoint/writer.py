"""Write copies in the background, and choose how often."""

from __future__ import annotations

import errno
import threading
import time
from collections.abc import Callable

from nbguard.checkpoint.files import Copy
from nbguard.checkpoint.runs import Run

_USUAL_S, _MOST_COST = 60.0, 0.02
_PIECE = 2**20  # numbers, so that checking them needs little memory


def _is_spoilt(copy: Copy) -> bool:
    """A weight may be -inf on purpose, as a mask is, and a gradient may overflow under a scaler."""
    models = tuple(f"{path}/" for path, kept in copy.facts["objects"].items() if "training" in kept)
    weights = (
        each for name, each in copy.tensors.items() if name.startswith(models) and each.is_floating_point()
    )
    return any(piece.isnan().any() for each in weights for piece in each.reshape(-1).split(_PIECE))


class Writer:
    def __init__(self, run: Run, every: float | None, on_result: Callable[[Copy, str, bool], None]) -> None:
        """`on_result` gets the copy, any reason why it was not written, and whether the disk is full."""
        self.run, self._every, self._on_result = run, every, on_result
        self.due_at = time.monotonic() + (every or _USUAL_S)
        self._thread: threading.Thread | None = None

    @property
    def busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

    def submit(self, copy: Copy, began: float, at_once: bool) -> None:
        """Its tensors are live. `at_once` writes those, which needs no second copy in memory."""
        self.wait()
        if at_once:
            self._write(copy, began, 0.0)
            return
        copy = Copy(copy.facts, {name: each.to("cpu", copy=True) for name, each in copy.tensors.items()})
        arguments = copy, began, time.monotonic() - began
        self._thread = threading.Thread(target=self._write, args=arguments, name="nbguard-checkpoint")
        self._thread.start()

    def _write(self, copy: Copy, began: float, pause: float) -> None:
        trouble, full, cpu = "", False, time.thread_time()
        try:
            if _is_spoilt(copy):
                trouble = "the weights hold NaN"
            else:
                self.run.add(copy)
        except Exception as error:
            trouble, full = (
                f"{type(error).__name__}: {error}",
                getattr(error, "errno", 0) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG),
            )
        cost = pause + time.thread_time() - cpu
        self.due_at = began + (self._every or max(_USUAL_S, cost / _MOST_COST))
        self._on_result(copy, trouble, full)
