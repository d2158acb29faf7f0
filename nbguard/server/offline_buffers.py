"""Keep only the newest update of each card among the messages that wait for a browser to come back.

With no browser connected, jupyter_server keeps all of a kernel's messages, with no limit. An update replaces
its whole output, so a browser that gets only the newest shows the same.
"""

from __future__ import annotations

import json
from typing import Any

from tornado import ioloop

from nbguard.log import optional
from nbguard.model.report import MIME

_EVERY_MS = 2000
_DELIMITER = b"<IDS|MSG>"  # a signature, the header, the parent, the metadata and the content follow it

Buffer = list[tuple[str, list[bytes]]]  # each message's channel and parts


def _display_updated_by(channel: str, parts: list[bytes]) -> str:
    """Return the display id, if the message is an update of a card or of its reminder, and else ""."""
    try:
        at = parts.index(_DELIMITER)
        header = parts[at + 2]
        packed = parts[at + 5]
        if channel != "iopub" or b'"update_display_data"' not in header or b"nbguard" not in packed:
            return ""
        content = json.loads(packed)
        is_ours = MIME in content["data"] or content["metadata"].get("nbguard") == "reminder"
        return str(content["transient"]["display_id"]) if is_ours else ""
    except (ValueError, LookupError, TypeError, AttributeError):
        return ""


class Thinner:
    """Thins one kernel's buffer, and reads each message only once."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer
        self._read = 0  # how many of its messages have been read
        self._newest: dict[str, int] = {}  # the index of each display's newest update

    def thin(self) -> None:
        while self._read < len(self.buffer):
            display = _display_updated_by(*self.buffer[self._read])
            if display in self._newest:
                self._drop(self._newest[display])
            if display:
                self._newest[display] = self._read
            self._read += 1

    def _drop(self, index: int) -> None:
        del self.buffer[index]
        self._read -= 1
        for display, at in self._newest.items():
            if at > index:
                self._newest[display] = at - 1


def keep_thin(kernel_manager: Any) -> None:
    """Thin the buffers from now on. This runs on the server's loop, as all else that touches them does."""
    thinners: dict[str, Thinner] = {}

    def thin_all() -> None:
        with optional("Dropping old updates of cards"):
            waiting = getattr(kernel_manager, "_kernel_buffers", {})
            buffers = {kernel: each["buffer"] for kernel, each in waiting.items() if "buffer" in each}
            for kernel, thinner in list(thinners.items()):
                if buffers.get(kernel) is not thinner.buffer:  # a browser has come for it
                    del thinners[kernel]
            for kernel, buffer in buffers.items():
                thinners.setdefault(kernel, Thinner(buffer)).thin()

    ioloop.PeriodicCallback(thin_all, _EVERY_MS).start()
