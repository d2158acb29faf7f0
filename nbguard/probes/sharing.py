"""Whether a process outside the kernel's family could end a thread's wait. Linux only.

A pipe, a socket pair, a file's lock or a lock in shared memory can be in the hands of a detached child
or of another program. Whatever cannot be read counts as such a process.
"""

from __future__ import annotations

import contextlib
import os
import socket
import stat
import struct
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

_KEEP_S = 1.5
_KEEP_TIMES = 50  # a survey is good for that long, or for so many times what it took
_SOCK_DIAG = 4
_BY_FAMILY = 20
_SHOW_PEER = 4
_ANY = 0xFFFFFFFF

_surveys: dict[tuple[int, Callable[[int], Iterator[str]]], tuple[float, set[str], set[str]]] = {}


def descriptors(pid: int) -> Iterator[str]:
    for name in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(OSError):
            yield os.readlink(f"/proc/{pid}/fd/{name}")


class Mapping(NamedTuple):
    span: range
    name: str  # of what is mapped, the same in every process
    writable: bool
    device: bool


def shared_maps(pid: int) -> Iterator[Mapping]:
    for line in Path(f"/proc/{pid}/maps").read_text(errors="replace").splitlines():
        span, rights, _, disk, inode, path = [*line.split(None, 5), ""][:6]
        if rights.endswith("s"):
            device = path.startswith("/dev/") and not path.startswith(("/dev/shm/", "/dev/zero"))
            yield Mapping(
                range(*(int(end, 16) for end in span.split("-"))), f"{disk} {inode}", "w" in rights, device
            )


def _mapped(pid: int) -> Iterator[str]:
    return (mapping.name for mapping in shared_maps(pid))


def _family(root: int) -> set[int]:
    return {root, *(child.pid for child in psutil.Process(root).children(recursive=True))}


def _only_family_holds(name: str, root: int, holdings: Callable[[int], Iterator[str]]) -> bool:
    began = time.monotonic()
    if _surveys.get((root, holdings), (0,))[0] < began:
        family = _family(root)
        inside: set[str] = set()
        outside: set[str] = set()
        for pid in psutil.pids():
            with contextlib.suppress(OSError):
                (inside if pid in family else outside).update(holdings(pid))
        if len(_surveys) > 8:
            _surveys.clear()
        _surveys[root, holdings] = (
            began + max(_KEEP_S, _KEEP_TIMES * (time.monotonic() - began)),
            inside,
            outside,
        )
    _, inside, outside = _surveys[root, holdings]
    return name in inside and name not in outside


def _peer(inode: int) -> int:
    """The other end of a Unix socket."""
    if sys.platform != "linux":
        raise OSError
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _SOCK_DIAG) as link:
        link.settimeout(1)
        request = struct.pack("=BBHIIIII", socket.AF_UNIX, 0, 0, _ANY, inode, _SHOW_PEER, _ANY, _ANY)
        link.send(struct.pack("=IHHII", 16 + len(request), _BY_FAMILY, 1, 0, 0) + request)
        kind, peer = struct.unpack_from("=4xH30xI", link.recv(4096))
    return int(peer) if kind == _BY_FAMILY else 0


def lock_holders(status: os.stat_result, awaited: bool = False) -> set[int]:
    """`awaited`: none unless somebody still waits, since the waiter may just have become the holder."""
    rows = [line.split() for line in Path("/proc/locks").read_text().splitlines()]
    if awaited and not any(row[1] == "->" and row[6].endswith(f":{status.st_ino}") for row in rows):
        return set()
    return {int(row[4]) for row in rows if row[1] != "->" and row[5].endswith(f":{status.st_ino}")}


def is_exposed(pid: int, first_argument: int | None, futex: bool, root: int) -> bool:
    """The system call's first argument is a lock's address, or else a descriptor."""
    with contextlib.suppress(OSError, ValueError, IndexError, struct.error, psutil.Error):
        if first_argument is None:
            return True
        if futex:
            names = [each.name for each in shared_maps(pid) if first_argument in each.span]
            return not all(_only_family_holds(name, root, _mapped) for name in names)
        path = f"/proc/{pid}/fd/{first_argument}"
        name = os.readlink(path)
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode):
            holders = lock_holders(status, awaited=True)
            return not (holders and holders <= _family(root))
        if name.startswith("socket:"):
            name = f"socket:[{_peer(status.st_ino)}]"
        # Any program may yet open a pipe that has a name.
        return name.startswith("/") or not _only_family_holds(name, root, descriptors)
    return True
