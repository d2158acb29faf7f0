"""Defaults for every guard, set with `%config NbGuard.timeout = 600` or in `ipython_config.py`."""

from __future__ import annotations

from typing import Any

import traitlets
from traitlets.config import Configurable

from nbguard.run.durations import seconds_in
from nbguard.run.options import Options


class NbGuard(Configurable):
    timeout = traitlets.Float(
        None,
        allow_none=True,
        help="End a cell after this many seconds of waiting for a batch or being blocked.",
    ).tag(config=True)
    workers = traitlets.Int(
        None, allow_none=True, help="Iterate every DataLoader with this many workers."
    ).tag(config=True)
    # Not "observe", which is a method of every Configurable.
    observe_only = traitlets.Bool(False, help="Report only: never stop or repair.").tag(config=True)
    recover = traitlets.Bool(False, help="Replace a failed or stuck worker, and go on.").tag(config=True)
    max_time = traitlets.Any(
        None, allow_none=True, help="Stop a guarded cell after this long, such as 90 or '11h30m'."
    ).tag(config=True)
    stop_on_nan = traitlets.Bool(False, help="Stop a training whose loss stays NaN.").tag(config=True)
    notify = traitlets.Bool(
        None, allow_none=True, help="Send alerts however short a cell is, or with False, never."
    ).tag(config=True)
    auto = traitlets.Bool(False, help="Guard every cell, as %nbguard auto does.").tag(config=True)
    record_every_cell = traitlets.Bool(
        True, help="Keep the flight record in cells with no guard too, so that any death is explained."
    ).tag(config=True)
    system_root = traitlets.Unicode(
        "/", help="The folder that holds proc and sys, where the cgroup's memory limit is read."
    ).tag(config=True)

    @traitlets.validate("timeout", "workers")
    def _check(self, proposal: Any) -> Any:
        try:
            Options(**{proposal["trait"].name: proposal["value"]})
        except ValueError as error:
            raise traitlets.TraitError(str(error)) from None
        return proposal["value"]

    @traitlets.validate("max_time")
    def _in_seconds(self, proposal: Any) -> float | None:
        try:
            return None if proposal["value"] is None else seconds_in(proposal["value"])
        except ValueError as error:
            raise traitlets.TraitError(f"max_time {error}") from None

    def options(self, **given: Any) -> Options:
        """Return these defaults, overridden by each given option that is not None."""
        defaults: dict[str, Any] = {
            "timeout": self.timeout,
            "workers": self.workers,
            "observe": self.observe_only and not given.get("recover"),
            "recover": self.recover,
            "notify": self.notify,
            "max_time": self.max_time,
            "stop_on_nan": self.stop_on_nan,
        }
        overrides = {name: value for name, value in given.items() if value is not None}
        return Options(**(defaults | overrides))


def in_kernel(shell: Any) -> bool:
    """Return whether the shell is a Jupyter kernel's, and not IPython in a terminal."""
    return hasattr(getattr(shell, "kernel", None), "iopub_socket")
