"""Record the first losses after each copy, and compare those of a resumed run with them."""

from __future__ import annotations

import contextlib
import enum
import functools
import math
from pathlib import Path

from nbguard.model.checkpoint import LossMismatch
from nbguard.model.units import counted

STEPS = 5
_OPEN_RECORDS = 2  # older copies are gone by then


class Strictness(enum.Enum):
    """Its value is the relative difference that is allowed."""

    EXACT = 1e-5  # another model of CPU may round differently
    DEVICE = 0.02  # a GPU, or another number of threads, adds in another order
    WORKERS = 0.75  # their random numbers differ, so each batch does


def read_losses(path: Path) -> list[float]:
    with contextlib.suppress(OSError, ValueError):
        return [float(line) for line in path.read_text().split("\n")[:-1]]  # the last line may be cut short
    return []


def _append(path: Path, copy: Path, loss: float) -> None:
    with contextlib.suppress(OSError):  # with no record, no check is claimed
        if copy.exists():
            with open(path, "a") as file:
                file.write(f"{loss!r}\n")


class LossRecorder:
    def __init__(self) -> None:
        self.open: dict[tuple[Path, Path], int] = {}  # the steps that each record still wants

    def begin(self, path: Path, copy: Path) -> None:
        self.open = {**dict(list(self.open.items())[1 - _OPEN_RECORDS :]), (path, copy): STEPS}

    def jobs_for(self, loss: float) -> list[functools.partial[None]]:
        jobs = [functools.partial(_append, path, copy, loss) for path, copy in self.open]
        self.open = {paths: left - 1 for paths, left in self.open.items() if left > 1}
        return jobs


class LossCheck:
    def __init__(self, recorded: list[float], strictness: Strictness, reasons: list[str], retry: str) -> None:
        self._recorded = recorded
        self._strictness = strictness
        self._reasons = reasons
        self._retry = retry
        self._seen: list[float] = []
        self.mismatch: LossMismatch | None = None

    @property
    def is_done(self) -> bool:
        return self.mismatch is not None or len(self._seen) == len(self._recorded)

    def see(self, loss: float, step: int) -> None:
        recorded = self._recorded[len(self._seen)]
        self._seen.append(loss)
        if not self._agrees(recorded, loss):
            self.mismatch = LossMismatch(
                step, f"{recorded:.7g}", f"{loss:.7g}", tuple(self._reasons), self._retry
            )

    def _agrees(self, recorded: float, loss: float) -> bool:
        if math.isnan(recorded) or math.isnan(loss):
            return math.isnan(recorded) and math.isnan(loss)
        allowed = self._strictness.value
        if self._strictness is Strictness.WORKERS:  # only the runs as a whole can be compared
            if len(self._seen) < STEPS:
                return True
            return math.isclose(sum(map(abs, self._recorded)), sum(map(abs, self._seen)), rel_tol=allowed)
        return math.isclose(recorded, loss, rel_tol=allowed, abs_tol=allowed * 1e-3)

    def in_words(self) -> str:
        is_too_short = self._strictness is Strictness.WORKERS and len(self._seen) < STEPS
        if self.mismatch or not self._seen or is_too_short:
            return ""
        steps = "step" if len(self._seen) == 1 else counted(len(self._seen), "step")
        if self._strictness is Strictness.EXACT or self._seen == self._recorded[: len(self._seen)]:
            return f"Checked: the losses of the next {steps} agree with the saved run's."
        return (
            f"Checked loosely: the losses of the next {steps} roughly agree with the saved run's. The "
            "device or the workers do not repeat exactly."
        )
