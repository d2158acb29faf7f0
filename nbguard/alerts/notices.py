"""Carry a notice from a sender to a card, in a file. It waits there if its kernel has gone meanwhile."""

from __future__ import annotations

import contextlib
import json
import time
import uuid
from pathlib import Path

import psutil

from nbguard.record.files import read_json, write_whole
from nbguard.record.flight import make_root
from nbguard.record.place import default_root

_KEEP_S = 24 * 3600
_MOST = 8  # files for one kernel


def folder() -> Path:
    return default_root() / "alerts"


def leave(place: Path, kernel: int, notice: str) -> None:
    """Leave a notice in the folder `place`, for the kernel that has this pid."""
    with contextlib.suppress(OSError):
        make_root(place.parent)
        place.mkdir(mode=0o700, exist_ok=True)
        if len(list(place.glob(f"{kernel}-*.json"))) < _MOST:
            path = place / f"{kernel}-{uuid.uuid4().hex}.json"
            write_whole(path, json.dumps({"format": 1, "at": time.time(), "notice": notice}))


def take(place: Path, kernel: int) -> list[str]:
    """Remove and return the notices for this kernel, and those for kernels that have gone."""
    notices = []
    for path in place.glob("*.json"):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            owner = int(path.name.partition("-")[0])
            if owner != kernel and psutil.pid_exists(owner):
                continue
            left = read_json(path) or {}
            path.unlink()  # which fails for all but one of those who have read it
            if time.time() - left["at"] < _KEEP_S:
                notices.append(str(left["notice"]))
    return notices
