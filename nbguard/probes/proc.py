"""Linux's files on a process or one of its threads. Each raises OSError where there is no such file."""

from __future__ import annotations

import os
from typing import NamedTuple


class Stat(NamedTuple):
    state: str  # R, S, D, T, t or Z
    cpu: float  # seconds
    rss: int
    exit_status: int  # a zombie's, as `wait` would give it


def read(pid: int, name: str, thread: int | None = None) -> str:
    if os.name == "nt":  # under Wine, the path would lead to an unrelated Linux process
        raise FileNotFoundError("/proc")
    task = "" if thread is None else f"task/{thread}/"
    with open(f"/proc/{pid}/{task}{name}", "rb", buffering=0) as file:
        return file.read(8192).decode(errors="replace").strip()


def stat(pid: int, thread: int | None = None) -> Stat:
    fields = (
        read(pid, "stat", thread).rpartition(")")[2].split()
    )  # its name comes first, and may hold anything
    cpu = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    return Stat(
        fields[0], cpu, int(fields[21]) * os.sysconf("SC_PAGE_SIZE"), int("".join(fields[49:50]) or 0)
    )


def has_signal(pid: int, field: str, number: int) -> bool:
    """`field` is SigCgt for those that it catches, or ShdPnd for those that are on their way."""
    mask = read(pid, "status").partition(f"{field}:")[2].split()[:1]
    return bool(int("".join(mask) or "0", 16) >> (number - 1) & 1)


def threads(pid: int) -> set[int]:
    return set(map(int, os.listdir(f"/proc/{pid}/task")))
