"""Track what a cell's output area holds, so that the card can be added without disturbing it."""

from __future__ import annotations

import math
import re
import time
import uuid

from nbguard.notebook import bars
from nbguard.notebook.iopub import Content, IoPub
from nbguard.notebook.tail import Tail

_LONGEST_LINE = 2000
_MOST_KEPT = 100
_MOST_BYTES = 8 * 2**20  # of outputs that may have to be shown again
# Heights are in lines of text. They are estimates, since the kernel cannot see the page.
_HIDING_LINES = 20  # this much output pushes a card off a laptop's screen
_IMAGE_LINES = 20
_WIDTH = 120  # characters
_REDRAW = re.compile(r"\r(?![\r\n])")
_CURSOR_UP = "\x1b[A"


def _height_of(kind: str, content: Content) -> int:
    """Estimate the height of an output that is not a stream."""
    if kind == "error":
        return sum(str(part).count("\n") + 1 for part in content.get("traceback", ()))
    data = content.get("data", {})
    html = str(data.get("text/html", ""))
    if any(mime.startswith("image/") or "plotly" in mime or "vega" in mime for mime in data):
        return _IMAGE_LINES
    if re.search(r"<(img|svg|iframe|video|canvas)\b", html):
        return _IMAGE_LINES
    text = str(data.get("text/markdown") or data.get("text/plain", ""))
    return max(text.count("\n"), html.count("<tr"), html.count("<br")) + 1


class Outputs:
    """One cell's output area. Only the thread that sends the kernel's outputs may use it."""

    def __init__(self, iopub: IoPub, parent: Content) -> None:
        self._iopub = iopub
        self._parent = parent
        self._began = time.time()
        self.card_id = ""
        self.tail = Tail()
        self.was_cleared = False
        self.clears_next = False  # after clear_output(wait=True), the next output replaces all
        self._space = ""  # the display id of an empty output ahead of a progress bar, for the card to fill
        self._height = 0
        self._count = 0  # of messages that have added to the outputs
        self._ours: dict[str, tuple[int, int]] = {}  # the height and count above each, by display id
        self._stream = ""  # "stdout" or "stderr", if the last output was text
        self._line = ""  # the last output's last line, while no newline has ended it
        self._line_at = 0.0
        self._bars_nest = False  # the cursor has been moved up
        self._kept: list[tuple[str, bytes]] | None = []  # the outputs on screen; None once they are too many
        self._bytes = 0

    def has(self, display_id: str) -> bool:
        return display_id in self._ours

    def hides(self, display_id: str) -> bool:
        """Return whether so much follows this output of ours that it cannot be seen from the end."""
        if display_id not in self._ours:
            return False
        height, _ = self._ours[display_id]
        return self._height - height >= _HIDING_LINES

    def is_last(self, display_id: str) -> bool:
        return self._ours.get(display_id) == (self._height, self._count)

    @property
    def has_card(self) -> bool:
        return self.has(self.card_id)

    @property
    def hides_card(self) -> bool:
        return self.hides(self.card_id)

    @property
    def can_show_again(self) -> bool:
        return self._kept is not None

    @property
    def open_line_age(self) -> float:
        """Seconds since a line that is still open, such as a progress bar, was written to."""
        return time.monotonic() - self._line_at if self._line else math.inf

    @property
    def in_a_bar(self) -> bool:
        """Whether an output that is added now would split a progress bar, or part it from an outer one."""
        if "\r" in self._line or _CURSOR_UP in self._line:
            return True
        return bars.count_text_bars(self._began) >= (1 if self._bars_nest else 2)

    @property
    def has_space(self) -> bool:
        """Whether the card should fill the space ahead of a bar. At the end it is easier to see."""
        return self.has(self._space) and (self.in_a_bar or not self.hides(self._space))

    def draws_a_bar(self, kind: str, content: bytes) -> bool:
        if kind != "stream" or b"\\r" not in content:
            return False
        return bool(_REDRAW.search(self._iopub.unpack(content)["text"]))

    def note(self, kind: str, content: bytes) -> None:
        if kind == "clear_output":
            self.was_cleared = True
            self.clears_next = True
            if not self._iopub.unpack(content).get("wait"):
                self._wipe()
            return
        if kind != "update_display_data":
            if self.clears_next:
                self._wipe()
            self._count += 1
            output = self._iopub.unpack(content)
            if kind == "stream":
                self._note_line(output["name"], output["text"])
                self.tail.add(output["name"], output["text"])
            else:
                self._note_line("", "")
                self._height += _height_of(kind, output)
        self._bytes += len(content)
        if self._kept is not None and len(self._kept) < _MOST_KEPT and self._bytes < _MOST_BYTES:
            self._kept.append((kind, content))
        else:
            self._kept = None

    def _wipe(self) -> None:
        self.tail.clear()
        self.clears_next = False
        self._ours = {}
        self._line = ""
        self._kept = []
        self._bytes = 0

    def _note_line(self, stream: str, text: str) -> None:
        if _CURSOR_UP in text:
            self._bars_nest = True
        self._height += text.count("\n") if "\r" in text else max(text.count("\n"), len(text) // _WIDTH)
        if stream == self._stream:
            text = self._line + text
        elif self._line:
            self._height += 1
        self._line = text.rpartition("\n")[2][-_LONGEST_LINE:]
        self._stream = stream
        self._line_at = time.monotonic()

    def update(self, display: Content) -> None:
        self._iopub.insert(self._parent, ("update_display_data", display))

    def keep_space(self) -> None:
        """Add an output that shows nothing, so that the card can later appear there. It is added once."""
        if not self._space and not self._line:
            self._space = uuid.uuid4().hex
            self.add({"data": {}, "metadata": {}, "transient": {"display_id": self._space}}, last=False)

    def update_card(self, card: Content) -> None:
        self.update(card | {"transient": {"display_id": self.card_id}})

    def add_card(self, card: Content, last: bool) -> None:
        """Put the card into the space that was kept for it, or else below the other outputs."""
        if self.has_space and not (last or self.clears_next or self.card_id):
            self.card_id = self._space
            self.update_card(card)
            return
        self.card_id = self.card_id or uuid.uuid4().hex
        self.add(card | {"transient": {"display_id": self.card_id}}, last)

    def add(self, display: Content, last: bool) -> None:
        """Add an output of ours below the others. `last` means that the cell will write no more."""
        before: list[tuple[str, Content | bytes]] = []
        after: list[tuple[str, Content | bytes]] = []
        if self.clears_next:  # it would take the place of the cell's plot, so that is shown again
            if self._kept:
                before += self._kept
            if not last:
                after.append(("clear_output", {"wait": True}))
            self.clears_next = not last
            self._ours = {}
        elif self._line and not last:  # erase a progress bar above it, and redraw that below
            redraws = self._line.split("\r")
            blank = " " * max(map(len, redraws))
            before.append(("stream", {"name": self._stream, "text": f"\r{blank}\r"}))
            after.append(("stream", {"name": self._stream, "text": "\r".join(redraws[-2:])}))
        self._iopub.insert(self._parent, *before, ("display_data", display), *after)
        self._ours[display["transient"]["display_id"]] = self._height, self._count
