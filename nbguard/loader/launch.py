"""Start torch's workers with an agent in each, leaving the user's loader as it is.

torch's iterator is handed a stand-in for the loader, whose only difference is its
`multiprocessing_context`; that context's `Process` wraps the worker loop.
"""

from __future__ import annotations

import functools
import inspect
import multiprocessing
import multiprocessing.reduction
import operator
import runpy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nbguard.agent import boot, worker
from nbguard.loader.pool import Pool
from nbguard.loader.slots import Slots
from nbguard.loader.worker_handle import WorkerHandle
from nbguard.record import slot as word


@dataclass(frozen=True)
class Wiring:
    slots: Slots
    stderr_pipe: int | None = None  # the relay's, when there is one


@functools.lru_cache(maxsize=4)
def parameters_of(loop: Callable[..., None]) -> tuple[str, ...]:
    return tuple(inspect.signature(loop).parameters)


class Call:
    """Unpickles as `function(*arguments)`."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> Any:
        return self._call


class BootingName(str):
    """A process name that starts the agent when it is unpickled, and becomes a plain string.

    The name is among the first things that a spawned child reads. The target arrives only after
    the main script has been imported again, which is too late to see that import fail.
    """

    slot_path: str
    stderr_pipe: int | None = None
    by_server = False
    pooled: bool | None = None  # None for a loader's worker
    sent = False

    def __reduce__(self) -> Any:
        name = str.__str__(self)
        if self.sent:
            return str, (name,)
        self.sent = True
        stderr = None
        if sys.platform != "win32" and self.by_server and self.stderr_pipe is not None:
            stderr = multiprocessing.reduction.DupFd(self.stderr_pipe)
        arguments = self.slot_path, self.stderr_pipe is not None, stderr, self.pooled
        booted = Call(runpy.run_path, boot.__file__, {"arguments": arguments, "name": name})
        return operator.getitem, (booted, "name")


class Context:
    def __init__(self, context: Any, pool: Pool, wiring: Wiring) -> None:
        self.recipes: list[tuple[Callable[..., None], dict[str, Any]]] = []  # each worker's, to make it again
        self._context = context
        self._pool = pool
        self.wiring = wiring
        self.recovers = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def Process(self, *, target: Callable[..., None], **options: Any) -> Any:
        self.recipes.append((target, options))
        slot = self.wiring.slots.take()
        method = self._pool.start_method
        pipe = self.wiring.stderr_pipe
        if slot:
            handed = slot if method == "fork" else slot.path
            target = functools.partial(worker.run, handed, pipe is not None, parameters_of(target), target)
        process = self._context.Process(target=target, **options)
        if slot and method != "fork":
            process.name = name = BootingName(process.name)
            name.slot_path = slot.path
            name.stderr_pipe = pipe
            name.by_server = method == "forkserver"
        if slot:
            slot.words[word.RECOVERS] = self.recovers
        self._pool.members.append(WorkerHandle(len(self._pool.members), process, slot, self.wiring.slots))
        return process


class LoaderWithAgents:
    def __init__(self, loader: Any, wiring: Wiring, room: tuple[int, int] | None) -> None:
        if room:
            self.num_workers = room[0]
            self.prefetch_factor = max(1, room[1] // room[0])
        context = loader.multiprocessing_context or multiprocessing
        self._loader = loader
        self.pool = Pool(context.get_start_method())
        self.multiprocessing_context = Context(context, self.pool, wiring)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
