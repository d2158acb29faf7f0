"""Read another process's stacks with py-spy, when it cannot answer for itself. The system may refuse."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from typing import Any

from nbguard.model.code import Frame, Thread

HOW_TO_GET = 'Install it with "pip install py-spy", or where that has no wheel, "cargo install py-spy".'
_DEADLINE_S = 5
_PATHS = ("lock_filename", "build_directory")


class Unavailable(Exception):
    """py-spy is missing, or may not read that process. The message says which."""


class Torn(Unavailable):
    """The process changed while it was being read, since it is not paused. Another try may succeed."""


def program() -> str | None:
    """Return the path of py-spy, or None if it is not installed."""
    folders = [sysconfig.get_path("scripts"), os.getenv("PATH", "")]
    return shutil.which("py-spy", path=os.pathsep.join(folders))


def dump(pid: int) -> list[Thread]:
    """Return the process's Python threads. It is read without being paused."""
    return [thread for thread, _ in dump_with_numbers(pid, locals_too=False)]


def dump_with_numbers(pid: int, locals_too: bool = True) -> list[tuple[Thread, dict[str, Any]]]:
    """Return each thread with a few of its local variables.

    Those are the whole numbers in torch's loader, named "function.variable", and the paths that lead to a
    lock file, by their bare names.
    """
    if (path := program()) is None:
        raise Unavailable(f"Reading this process's stacks from outside needs py-spy. {HOW_TO_GET}")
    command = [path, "dump", "--json", "--nonblocking", "--pid", str(pid)]
    if locals_too:
        command.append("--locals")
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_DEADLINE_S, check=False
        )
        if done.returncode:
            said = (done.stderr + done.stdout).decode("utf-8", "replace")
            if "Failed to get stack traces" in said:
                raise Torn(_refusal(pid, said))
            raise Unavailable(_refusal(pid, said))
        return [(_thread(thread), _numbers(thread)) for thread in json.loads(done.stdout)]
    except (OSError, ValueError, KeyError, subprocess.TimeoutExpired) as error:
        raise Unavailable(f"py-spy failed: {error}") from error


def _function(frame: dict[str, Any]) -> str:
    return str(frame["name"]).rpartition(".")[2]  # some releases put the class in front


def _thread(thread: dict[str, Any]) -> Thread:
    frames = tuple(Frame(f["filename"], f["line"], _function(f)) for f in reversed(thread["frames"]))
    name = thread["thread_name"] or ""
    native_id = thread["os_thread_id"] or 0
    return Thread(name, frames, native_id=native_id, holds_gil=thread["owns_gil"])


def _numbers(thread: dict[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for frame in thread["frames"]:  # innermost first, so the outermost wins
        for local in frame.get("locals") or ():
            name = local["name"]
            value = local.get("repr") or ""
            if name in _PATHS and re.fullmatch('".*"', value):
                found[name] = value[1:-1]
            elif re.search(r"torch.utils.data", frame["filename"]) and re.fullmatch(r"\d{1,18}", value):
                found[f"{_function(frame)}.{name}"] = int(value)
    return found


def _refusal(pid: int, said: str) -> str:
    """Return a message for the user, from what py-spy said when it failed."""
    if not re.search(r"permission|not permitted|denied|requires root|os error (1|5|13)\b", said, re.I):
        first_line, _, _ = said.strip().partition("\n")
        return f"py-spy could not read process {pid}: {first_line}"
    why = {
        "darwin": "macOS lets only root read another process",
        "win32": "it belongs to another user, or runs as administrator",
    }.get(sys.platform, "that needs ptrace rights, which Ubuntu and most containers do not give")
    again = "from an administrator's prompt" if sys.platform == "win32" else "with sudo"
    return (
        f'The system refuses to let py-spy read process {pid}: {why}. Run "nbguard inspect {pid}" {again}, '
        "or use %%guarded_train next time, which needs no such rights."
    )
