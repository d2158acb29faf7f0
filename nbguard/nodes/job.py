"""Which job this process is a rank of, where that job's store is, and what our keys in it are called."""

from __future__ import annotations

import hashlib
import os
import socket
import sys
from dataclasses import dataclass

from nbguard.nodes.status import FORMAT, host_name

_C10D = "torch.distributed.distributed_c10d"


@dataclass(frozen=True)
class Job:
    """A torch.distributed job, as one of its ranks knows it."""

    rank: int
    world: int
    store_kind: str = "TCPStore"
    store_host: str = ""
    store_port: int = 0
    name: str = ""  # torchrun's id for the run. Several jobs may share one store
    restart: int = 0  # each node counts for itself, so the ranks of one job may disagree
    host: str = ""
    node: str = ""
    store_outlives_ranks: bool = False  # torchrun runs it, and not rank 0
    group: int = 0  # tells one process group from the next in this process

    @property
    def prefix(self) -> str:
        """What each of our keys begins with."""
        digest = hashlib.sha256(f"{self.name} {self.world}".encode(errors="replace")).hexdigest()
        return f"nbguard/{FORMAT}/{digest[:12]}"

    def pulse_key(self, rank: int) -> str:
        return f"{self.prefix}/{rank}"

    def status_key(self, rank: int, life: str) -> str:
        """`life` tells one process that has been this rank from another."""
        return f"{self.prefix}/{rank}/{life}"

    def ping_key(self, rank: int, life: str, number: int) -> str:
        return f"{self.status_key(rank, life)}/ping/{number}"


def of_this_process() -> Job | None:
    """Return the job of the default process group, or None if there is none.

    This asks the store nothing, and keeps no reference to it, which would keep its server running.
    """
    try:
        c10d = sys.modules[_C10D]
        group = c10d.GroupMember.WORLD
        _, store = c10d._world.pg_map[group]
        while isinstance(store, c10d.PrefixStore):
            store = store.underlying_store
        rank = group.rank()
        world = group.size()
    except (KeyError, AttributeError, RuntimeError):
        return None
    if not isinstance(store, sys.modules["torch.distributed"].TCPStore):
        return Job(rank, world, type(store).__name__)
    restart = os.getenv("TORCHELASTIC_RESTART_COUNT", "")
    by_torchrun = os.getenv("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return Job(
        rank=rank,
        world=world,
        store_host=store.host,
        store_port=store.port,
        name=os.getenv("TORCHELASTIC_RUN_ID", ""),
        restart=int(restart) if restart.isdecimal() else 0,
        host=host_name(socket.gethostname()),
        node=os.getenv("GROUP_RANK", ""),
        store_outlives_ranks=by_torchrun and os.getenv("MASTER_PORT") == str(store.port),
        group=id(group),
    )
