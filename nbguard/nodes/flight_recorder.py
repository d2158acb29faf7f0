"""Ask torch's Flight Recorder which collective this rank has come to. It is private, and may be off."""

from __future__ import annotations

import json
import sys
from typing import Any

from nbguard.log import optional
from nbguard.model.ranks import Recorded

_DUMPS = ("_dump_nccl_trace_json", "_dump_fr_trace_json")


def read() -> Recorded | None:
    """Return the first collective that is not over, or else the last. This takes some 50 ms."""
    native = sys.modules.get("torch._C._distributed_c10d")
    found = []
    for name in _DUMPS:
        with optional("Reading torch's Flight Recorder"):
            if hasattr(native, name) and (recorded := pick(json.loads(getattr(native, name)()))):
                found.append(recorded)
    return min(found, key=lambda recorded: recorded.is_over, default=None)


def pick(dump: dict[str, Any]) -> Recorded | None:
    entries = [entry for entry in dump.get("entries", ()) if not entry["is_p2p"]]
    if not entries:
        return None
    entry = next((each for each in entries if not _is_over(each)), entries[-1])
    return Recorded(
        group=str(entry["process_group"][0]),
        number=int(entry["collective_seq_id"]),
        name=str(entry["profiling_name"]).rpartition(":")[2],
        shapes=", ".join(map(str, entry["input_sizes"][:4])),
        is_over=_is_over(entry),
    )


def _is_over(entry: dict[str, Any]) -> bool:
    return bool(entry["retired"]) or entry["state"] == "completed"
