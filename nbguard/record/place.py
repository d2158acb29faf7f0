"""Where records are. It imports little, since `%load_ext` needs it."""

from __future__ import annotations

import contextlib
from pathlib import Path

from jupyter_core.paths import jupyter_runtime_dir

from nbguard.record import layout


def default_root() -> Path:
    return Path(jupyter_runtime_dir(), "nbguard")


def may_hold_news() -> bool:
    """Whether there is any record that has not been told of."""
    with contextlib.suppress(OSError):
        return any(not (each / layout.SEEN).exists() for each in default_root().glob("[0-9]*-*"))
    return False
