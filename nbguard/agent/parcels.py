"""In a spawned pool's worker: fetch and unpack what the kernel has packed for this pool.

`nbguard.children.shipping` has the picture.
"""

from __future__ import annotations

import io
import multiprocessing
import os
import pickle
from multiprocessing.connection import Client
from typing import Any, NamedTuple

from nbguard.agent import cell_globals, shipped


class Parcel(NamedTuple):
    data: bytes
    attachments: list[Any]  # what is pickled anew for each worker: locks, pipes, and the memory of tensors


class Ticket(NamedTuple):
    """What a task carries in place of a parcel."""

    kernel: int  # its pid
    pool: int
    number: int
    address: str = ""  # of the kernel's server
    enclosed: tuple[Parcel, ...] = ()  # a worker that is starting gets them this way

    @property
    def is_in_the_kernel(self) -> bool:
        """A Pool that is terminated reads its unsent tasks back. That must change nothing."""
        return os.getpid() == self.kernel


class _Inbox:
    """A parcel may refer to objects in earlier ones, so one unpickler reads them all, in order."""

    def __init__(self) -> None:
        self.contents: list[Any] = []
        self._file = io.BytesIO()
        self._unpickler = pickle.Unpickler(self._file)

    def unpack(self, parcel: Parcel) -> None:
        _attachments[:] = parcel.attachments
        self._file.write(parcel.data)
        self._file.seek(0)
        content, _ = self._unpickler.load()
        self.contents.append(content)
        self._file.seek(0)
        self._file.truncate()
        _attachments.clear()

    def fetch(self, ticket: Ticket) -> None:
        numbers = range(len(self.contents), ticket.number + 1)
        with Client(ticket.address, authkey=multiprocessing.current_process().authkey) as kernel:
            kernel.send((os.getpid(), ticket.pool, numbers))
            answers = [kernel.recv() for _ in numbers]  # first, so that other workers need not wait
        while answers:
            answer = answers.pop(0)
            if isinstance(answer, Exception):
                raise answer
            self.unpack(answer)


_inboxes: dict[int, _Inbox] = {}
_attachments: list[Any] = []  # of the parcel that is being unpacked


def attachment(index: int) -> Any:
    return _attachments[index]


def content(ticket: Ticket) -> Any:
    if ticket.pool not in _inboxes:
        _inboxes[ticket.pool] = _Inbox()
    inbox = _inboxes[ticket.pool]
    for parcel in ticket.enclosed[len(inbox.contents) :]:
        inbox.unpack(parcel)
    if ticket.number >= len(inbox.contents):
        inbox.fetch(ticket)
    return inbox.contents[ticket.number]


def definition(ticket: Ticket, number: int, view: object) -> Any:
    """A class or a function. `view` is there only to be unpickled first."""
    if ticket.is_in_the_kernel:
        return shipped.originals[number]
    return content(ticket)


def view(ticket: Ticket, is_the_tasks_own: bool) -> None:
    """The globals of a function. A task's own function comes first in its pickle, and its view counts."""
    if ticket.is_in_the_kernel:
        return
    if is_the_tasks_own:
        cell_globals.use(content(ticket))
    else:
        cell_globals.offer(content(ticket))
