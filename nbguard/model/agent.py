"""What a worker's agent tells of. Apart from the rest of the evidence, which is slow to import."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

# done: told to stop. interrupted: left by itself, as on SIGINT. unknown: it has no agent.
Phase = Literal["starting", "init", "idle", "loading", "collating", "done", "interrupted", "unknown"]


@dataclass(frozen=True)
class Handle:
    """An open file or connection that forked workers inherited and use."""

    path: str
    kind: Literal["file", "zip", "tar", "sqlite", "hdf5", "lmdb"]
    target: str = ""
    owner: str = ""  # the class whose attribute it is
    cls: str = ""  # its own
    among: str = ""  # "list", "tuple" or "dict", where it is in one that holds only its like
    fixed: bool = False  # no assignment in a cell could replace it
