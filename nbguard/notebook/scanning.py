"""`%nbguard scan NAME`."""

from __future__ import annotations

import ast
import math
import os
import re
import time
from collections.abc import Sized
from typing import Any

from IPython.core.error import UsageError
from IPython.display import DisplayHandle

from nbguard.agent.objects import is_a
from nbguard.culprit.sweep import Sweep
from nbguard.loader.recent import Source
from nbguard.run.options import MOST_WORKERS
from nbguard.views import scan as view

USAGE = "Usage: %nbguard scan NAME [--workers N] [--timeout SECONDS]"
_FLAG = re.compile(r"(?:^|\s)--(workers|timeout)[ =]+(\S+)")
_MOST_BY_DEFAULT, _SHOW_EVERY_S = 8, 0.5


def _parse(line: str) -> tuple[str, int, float | None]:
    flags, name = dict(_FLAG.findall(line)), _FLAG.sub("", line).strip()
    try:
        workers, timeout = int(flags.get("workers", 1)), float(flags.get("timeout", 1))
        simple = isinstance(ast.parse(name, mode="eval").body, (ast.Name, ast.Attribute, ast.Subscript))
    except (SyntaxError, ValueError):
        raise UsageError(USAGE) from None
    if not (simple and 0 < workers <= MOST_WORKERS and 0 < timeout < math.inf):
        raise UsageError(f"NAME must be a variable or a part of one, and each number above 0.\n{USAGE}")
    return name, workers * ("workers" in flags), timeout if "timeout" in flags else None


def scan(shell: Any, line: str) -> None:
    name, workers, timeout = _parse(line)
    try:
        target = shell.ev(name)
    except (NameError, AttributeError, LookupError) as error:
        raise UsageError(f"There is no {name} to scan: {error!r}") from None
    loader = target if is_a(target, "torch", "DataLoader") else None
    dataset, data = (target, name) if loader is None else (loader.dataset, f"{name}.dataset")
    by_index = (
        hasattr(dataset, "__getitem__")
        and isinstance(dataset, Sized)
        and not isinstance(dataset, (str, dict))
    )
    if not by_index or is_a(dataset, "torch", "IterableDataset"):
        raise UsageError(
            f"{data} is a {type(dataset).__name__}. A scan needs a dataset that is read by index."
        )
    workers = workers or getattr(loader, "num_workers", 0) or min(_MOST_BY_DEFAULT, os.cpu_count() or 1)
    source = Source(dataset, None, True, None, 0) if loader is None else Source.of(loader, loader.num_workers)
    sweep = Sweep(source, workers, getattr(loader, "multiprocessing_context", None), timeout)
    bar = _Bar(sweep, len(dataset))
    try:
        sweep.run(bar.show)
    finally:
        bar.show(now=True)
        print(view.render(sweep.result(), data))


class _Bar:
    def __init__(self, sweep: Sweep, total: int) -> None:
        self._sweep, self._total, self._handle, self._shown_at = (
            sweep,
            total,
            DisplayHandle(),
            time.monotonic(),
        )
        self._handle.display(self._bundle(), raw=True)

    def _bundle(self) -> dict[str, str]:
        done, total = self._sweep.done, self._total
        words = f"{done:,} of {total:,} samples"
        return {
            "text/plain": words,
            "text/html": f'<progress value="{done}" max="{total}"></progress> {words}',
        }

    def show(self, now: bool = False) -> None:
        if now or time.monotonic() - self._shown_at >= _SHOW_EVERY_S:
            self._shown_at = time.monotonic()
            self._handle.update(self._bundle(), raw=True)
