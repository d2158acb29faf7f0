"""The Python processes that a guarded cell has started, and that train: ranks, or a plain script.

A rank is one process of a torch.distributed job. A collective is a call that needs the other ranks.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal

from nbguard.model.code import Frames

# Two special values of `Collective.name`.
JOINING = "init_process_group"
ON_THE_GPU = "a collective on the GPU"

# What a rank raises when another one has ended.
LOST_CONNECTION = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Broken pipe|remote process exited|Read error|Write error"
    r"|Socket closed"
)
SILENT_S = 5.0  # a remote rank that has written no status for this long is silent

# A process that runs answers a ping even while its GIL is held. It is empty until that is known.
Ping = Literal["", "answered", "unanswered"]


@dataclass(frozen=True)
class Collective:
    """A rank is inside one call that needs the other ranks."""

    name: str
    seconds: float
    usual: float = 0  # the seconds that the longest earlier one took
    frames: Frames = ()
    needs: tuple[int, ...] = ()  # the ranks that take part; empty if the call does not say
    group: str = ""  # its process group's name; empty if the call does not say


@dataclass(frozen=True)
class Recorded:
    """From torch's Flight Recorder: a rank's first collective that is not over, or else its last."""

    group: str
    number: int  # among the collectives of that group
    name: str
    shapes: str = ""
    is_over: bool = False


@dataclass(frozen=True)
class Remote:
    """What is known only of a rank that is seen through the job's store. Its process is never examined."""

    host: str
    nearby: bool = False  # it is on the same node as the rank that has read it
    blocked: bool = False  # by its own guard's judgement, nothing can end its wait
    alerts: bool = False  # it sends the job's alerts
    silent_for: float = 0  # 0 unless it is silent
    ping: Ping = ""


@dataclass(frozen=True)
class Place:
    """What a process knows of its own part in a job.

    Only a rank has this, or a process that a guard has started.
    """

    program: str = ""
    rank: int | None = None  # None until it begins to join a process group
    world: int = 0  # the number of ranks in the job
    collective: Collective | None = None
    nccl: bool = False  # its collectives may run on a GPU, and so make progress with no use of the CPU
    one_block: bool = False  # only a `with` block is guarded, so the guard's end is not the program's
    by_torchrun: bool = False  # its parent does nothing but wait for it
    recorded: Recorded | None = None  # read only once it has stood still for a while
    sees_the_job: bool = False  # it reads the other ranks' statuses, so its findings are about them too
    rank_0_alerts: bool = False  # it has read that rank 0, on another node, sends the job's alerts
