"""Stacks from outside, for a process that cannot answer for itself. The system may refuse."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sysconfig

from nbguard.model.code import Frame, Thread

_DEADLINE_S = 5


class Unavailable(Exception):
    """py-spy is missing, or may not read that process."""


def dump(pid: int) -> list[Thread]:
    """The process's Python threads. It is read without being paused."""
    folders = os.pathsep.join([sysconfig.get_path("scripts"), os.getenv("PATH", "")])
    program = shutil.which("py-spy", path=folders)
    if program is None:
        raise Unavailable("py-spy is not installed")
    command = [program, "dump", "--json", "--nonblocking", "--pid", str(pid)]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_DEADLINE_S, check=False
        )
        if done.returncode:
            raise Unavailable(done.stderr.decode("utf-8", "replace").strip().partition("\n")[0])
        return [
            Thread(
                thread["thread_name"] or "",
                tuple(Frame(f["filename"], f["line"], f["name"]) for f in reversed(thread["frames"])),
                native_id=thread["os_thread_id"] or 0,
            )
            for thread in json.loads(done.stdout)
        ]
    except (OSError, ValueError, KeyError, subprocess.TimeoutExpired) as error:
        raise Unavailable(str(error)) from error
