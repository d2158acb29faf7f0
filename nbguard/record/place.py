"""Find the flight records and the addresses for alerts. This imports little, since `%load_ext` needs it."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from jupyter_core.paths import jupyter_config_dir, jupyter_runtime_dir

from nbguard.model import codec
from nbguard.record import layout
from nbguard.record.files import read_json
from nbguard.record.owner import Owner

ADDRESS_VARIABLE = "NBGUARD_NOTIFY"


def default_root() -> Path:
    return Path(jupyter_runtime_dir(), "nbguard")


def address_file() -> Path:
    return Path(jupyter_config_dir(), "nbguard", "addresses.txt")


def may_have_addresses() -> bool:
    return bool(os.getenv(ADDRESS_VARIABLE)) or os.path.exists(address_file())


def environment_without_addresses() -> dict[str, str]:
    """Return the environment for a process of nbguard's own."""
    return {name: value for name, value in os.environ.items() if name != ADDRESS_VARIABLE}


def may_hold_news(successor: Owner) -> bool:
    """Return whether an earlier kernel of the same notebook has left a record that was never shown."""
    for folder in default_root().glob("[0-9]*-*"):
        with contextlib.suppress(OSError, ValueError):
            owner = codec.decode(Owner, read_json(folder / layout.OWNER))
            if owner.precedes(successor) and not (folder / layout.SEEN).exists():
                return True
    return False
