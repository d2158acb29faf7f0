"""Keep a cell's outputs small, though it prints all night. Their start and their end are kept."""

from __future__ import annotations

import json
import re
from typing import Any

from nbformat import v4

from nbguard.model.report import MIME

HEAD_CHARACTERS = 50_000  # of one stretch of text
TAIL_CHARACTERS = 450_000
HEAD_OUTPUTS = 50  # of one cell
MOST_OUTPUTS = 500
MOST_CHARACTERS = 20_000_000  # in one cell. The newest output is kept whatever its size
_TEXT_GAP = "\n[nbguard run has left out some text here]\n"
_OUTPUTS_GAP = "[nbguard run has left out some outputs here]"
_REDRAWN = re.compile(r"^[^\n]*\r(?=[^\r\n])", re.MULTILINE)


def _size(output: Any) -> int:
    if output.output_type == "stream":
        return len(output.text)
    parts = output.get("data", {}).values()
    return sum(len(part if isinstance(part, str) else json.dumps(part, default=str)) for part in parts)


def _joined(earlier: str, more: str) -> str:
    """Add text as a front end does: of a line that is drawn again, such as a progress bar, the last stays."""
    lines, newline, open_line = earlier.rpartition("\n")
    text = lines + newline + _REDRAWN.sub("", open_line + more)
    if len(text) > HEAD_CHARACTERS + len(_TEXT_GAP) + TAIL_CHARACTERS:
        return text[:HEAD_CHARACTERS] + _TEXT_GAP + text[-TAIL_CHARACTERS:]
    return text


def _is_the_gap(output: Any) -> bool:
    return bool(output.get("data", {}).get("text/plain") == _OUTPUTS_GAP)


def is_a_card(output: Any) -> bool:
    return MIME in output.get("data", {})


class Trimmer:
    """Tidies one cell's outputs as they come."""

    def __init__(self) -> None:
        self._added = 0  # characters since the outputs were last measured

    def tidy(self, outputs: list[Any]) -> None:
        """Call this after each output that is added."""
        newest = outputs[-1]
        self._added += _size(newest)
        if newest.output_type == "stream":
            earlier = ""
            if len(outputs) > 1 and outputs[-2].output_type == "stream" and outputs[-2].name == newest.name:
                earlier = outputs.pop(-2).text
            newest.text = _joined(earlier, newest.text)
        if len(outputs) > MOST_OUTPUTS or self._added > MOST_CHARACTERS / 10:
            self._added = 0
            _leave_out_the_middle(outputs)


def _leave_out_the_middle(outputs: list[Any]) -> None:
    sizes = list(map(_size, outputs))
    if len(outputs) <= MOST_OUTPUTS and sum(sizes) <= MOST_CHARACTERS:
        return
    start = _how_many_fit(sizes[: min(HEAD_OUTPUTS, len(sizes) - 1)], MOST_CHARACTERS / 10)
    last_sizes = sizes[start:][::-1][: MOST_OUTPUTS * 3 // 4]
    end = len(outputs) - max(1, _how_many_fit(last_sizes, MOST_CHARACTERS * 0.7))
    if start < end:
        head = [each for each in outputs[:start] if not _is_the_gap(each)]
        cards = list(filter(is_a_card, outputs[start:end]))[-1:]
        gap = v4.new_output("display_data", {"text/plain": _OUTPUTS_GAP})
        outputs[:end] = [*head, *cards, gap]


def _how_many_fit(sizes: list[int], room: float) -> int:
    for count, size in enumerate(sizes):
        room -= size
        if room < 0:
            return count
    return len(sizes)
