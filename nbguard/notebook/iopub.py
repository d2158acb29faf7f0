"""The kernel's messages to its front ends, overheard and added to in the one thread that sends them all.

Only there is their order known, so only there can a card be fitted between two of them.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from nbguard.log import logger, optional
from nbguard.notebook import compat

Content = dict[str, Any]
Listener = Callable[[str, bytes], None]  # is given a message's type and its packed content
_OUTPUTS = {"stream", "display_data", "update_display_data", "execute_result", "error", "clear_output"}
_SHORT = 400  # bytes; an Output widget's word that it captures is shorter


class IoPub:
    def __init__(self, kernel: Any) -> None:
        self._session = kernel.session
        self._socket = kernel.iopub_socket
        self._pid = os.getpid()
        self._listeners: dict[str, Listener] = {}  # by request
        self._captures: dict[str, str] = {}  # an Output widget's comm, to the request whose outputs it takes
        self._send, self._schedule, self.close = compat.intercept_iopub(kernel, self._overhear)

    def unpack(self, packed: bytes) -> Content:
        return dict(self._session.unpack(packed))

    def later(self, work: Callable[[], object]) -> None:
        """Have it done in the sending thread, after all that has been sent so far."""

        def carefully() -> None:
            with optional("Placing the card"):
                work()

        self._schedule(carefully)

    def listen(self, request: str, listener: Listener | None) -> None:
        """It hears of each output that is about to reach that request's cell."""
        if listener:
            self._listeners[request] = listener
        else:
            self._listeners.pop(request, None)

    def publish(self, kind: str, content: Content, parent: Content) -> None:
        """From any thread, as the cell's own output."""
        self._session.send(self._socket, kind, content, parent=parent, ident=kind.encode())

    def insert(self, parent: Content, *messages: tuple[str, Content | bytes]) -> None:
        """In the sending thread. They reach the cell itself, past any Output widget."""
        request = parent.get("header", {}).get("msg_id")
        widgets = [comm for comm, captured in self._captures.items() if captured == request]
        lifted, restored = ([_capture(comm, of) for comm in widgets] for of in ("", request))
        for kind, content in [*lifted, *messages, *restored]:
            message = self._session.msg(kind, content, parent=parent)
            self._send(self._session.serialize(message, ident=kind.encode()))

    def _overhear(self, frames: list[bytes]) -> None:
        if os.getpid() != self._pid:  # a forked child's messages come here again, by way of the kernel
            return
        try:
            _, header, parent, _, content, *_ = self._session.feed_identities(frames)[1]
            if len(content) < _SHORT and b'"msg_id"' in content:
                self._note_capture(self.unpack(content))
            if self._listeners and (kind := self.unpack(header)["msg_type"]) in _OUTPUTS:
                request = self.unpack(parent).get("msg_id")
                if request in self._listeners and request not in self._captures.values():
                    self._listeners[request](kind, content)
        except Exception:
            self._pid = 0  # first, since the log may itself be an output
            logger.warning("Following the cell's outputs failed", exc_info=True)

    def _note_capture(self, content: Content) -> None:
        if "comm_id" in content and (request := content["data"].get("state", {}).get("msg_id")) is not None:
            self._captures.pop(content["comm_id"], None)
            self._captures.update({content["comm_id"]: request} if request else {})


def _capture(comm: str, request: str) -> tuple[str, Content]:
    update = {"method": "update", "state": {"msg_id": request}, "buffer_paths": []}
    return "comm_msg", {"comm_id": comm, "data": update}
