"""Tell whether a training is in mid-step: it has called backward(), and its optimizer is still to step."""

from __future__ import annotations

import gc
import math
import sys

from nbguard.loader.tap import Tap

# An optimizer may never be seen to step: a GradScaler skips it, or it is compiled. So the wait for it ends
# after a number of calls of backward(). These are generous guesses at the longest accumulation.
_MOST_BEFORE_A_FIRST_STEP = 256
_TIMES_THE_AVERAGE = 4
_SPARE = 8


class Gradients:
    def __init__(self, tap: Tap) -> None:
        self._tap = tap
        self._waited = 0  # calls of backward() since the wait began
        self._has_an_optimizer: bool | None = None

    def count_backward(self) -> None:
        self._waited += 1

    def await_a_step(self) -> bool:
        tap = self._tap
        if tap.optimizer_steps != tap.optimizer_steps_at_backward:
            return False
        if tap.optimizer_steps:
            average = math.ceil(tap.steps / tap.optimizer_steps)
            return self._waited <= _TIMES_THE_AVERAGE * average + _SPARE
        if self._has_an_optimizer is None:
            self._has_an_optimizer = _an_optimizer_has_gradients()
        return self._has_an_optimizer and self._waited <= _MOST_BEFORE_A_FIRST_STEP


def _an_optimizer_has_gradients() -> bool:
    """Return False for a loop that updates its weights by hand, and so has no step to wait for."""
    base = sys.modules["torch"].optim.Optimizer
    optimizers = [each for each in gc.get_objects() if type.__subclasscheck__(base, type(each))]
    for optimizer in optimizers:
        for group in vars(optimizer).get("param_groups", ()):
            if any(weight.is_leaf and weight.grad is not None for weight in group["params"]):
                return True
    return False
