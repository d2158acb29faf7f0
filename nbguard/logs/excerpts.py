"""Find the errors in a log of any size, in one pass.

A terminal wraps lines anywhere, and a forum drops indentation and curls quotes. So the search runs on
the text with its spaces and quotes taken out, and only the few places that match are read closely.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from nbguard.logs import prose
from nbguard.logs.tracebacks import unstyled
from nbguard.model.code import Error, Frame

_OVERLAP = 16_000
_BEFORE = 12_000
_AFTER = 1500  # characters
_EACH = 3
_TRIES = 8  # for one phrase: errors kept in all, and places tried in each piece
_IN_A_FRAME = ("obj = _ForkingPickler.dumps(obj)",)  # the error that such a phrase leads to is further down
_ALIKE = 6  # letters
_LOOSE = " \t\r\n'\"`\0"
_SQUASH = bytes(range(256)).lower(), _LOOSE.encode()
_QUOTES = {0x2018: "'", 0x2019: "'", 0x201C: '"', 0x201D: '"', 0x201E: '"', 0xA0: " ", 0x2013: "-", 0: ""}
_PREFIX = re.compile(
    r"(?:[ \t]*(?:\[?\d{4}-\d\d-\d\d[T ][\d:.,]+Z?\]?|\[?\d\d:\d\d:\d\d[\d.,]*\]?|\[(?:rank ?|default)\d+\]:?"
    r"|\[\d+,\d+\]<std\w+>:|\(\w+ pid=\d+[^)]{0,40}\)|\d{1,4}:(?= )|>(?= )|[\w.-]{1,40} +\|(?= )))+"
)
_FRAME = re.compile(
    r'File\s*"?([^"\n]{1,400}(?:\n[^"\n]{1,200})?)"?\s*,\s*line\s*(\d{1,9}),?\s*in\s*(\S+)'
    r"|File (\S{1,400}):(\d{1,9}), in (?:\w+\.)*(\w+)|^(\S{1,400}\.py) in ()(\w+)\(",
    re.M,
)
_RAISED = re.compile(r"(?:\w+\.)*(\w*(?:Error|Exception|BadZipFile)|error)(?::\s?|$)")
_SOURCE = re.compile(r"(?:-+> *)?\d+ {2,}|-+> *\d|(?:raise|except|assert|if|print)\b|[#\"]|f['\"]")
_NEW_THOUGHT = re.compile(
    r"File |Traceback|frame #|CUDA kernel errors|For debugging|Compile with|Search for|During |The above"
)
_PASSED_ON = re.compile(rb"indataloaderworkerprocess(\d{1,6})\.original")
_KILLED = re.compile(r"^(?:.*: line \d+: +\d+ )?Killed\b.{0,200}\s*\Z", re.M)


def _squashed(text: str) -> bytes:
    return text.encode("ascii", "ignore").translate(*_SQUASH)


@functools.cache
def _loosely(phrase: str) -> re.Pattern[str]:
    letters = (re.escape(letter) for letter in phrase if letter not in _LOOSE)
    return re.compile("[ \t\r\n'\"`]{0,40}".join(letters), re.IGNORECASE)


class Wanted:
    """What to look for in a log.

    An anchor is in an error's first line. The other phrases are only joined again where a line was wrapped.
    """

    def __init__(self, anchors: Iterable[str], others: Iterable[str]) -> None:
        keys = {anchor: _squashed(anchor) for anchor in anchors}
        self.keys = keys | {other: _squashed(other) for other in others}
        # One pass over the text rules out all that begin alike.
        self.groups: dict[bytes, list[str]] = {}
        for anchor, key in keys.items():
            if not any(other != key and other in key for other in keys.values()):
                self.groups.setdefault(key[:_ALIKE], []).append(anchor)


def errors_in(pieces: Iterable[str], wanted: Wanted) -> list[Error]:
    found: dict[str, dict[str, Error]] = {phrase: {} for phrase in wanted.keys}
    text = ""
    for text, start, end in _windows(pieces):
        for phrase, at in _places(text, wanted, lambda phrase: len(found[phrase]) < _EACH, start, end):
            if len(found[phrase]) < _EACH and (error := _read(text, at, phrase, wanted)):
                found[phrase].setdefault(error.text, error)
    errors = {error.text: error for each in found.values() for error in each.values()}
    killed = _KILLED.search("\n".join(map(str.strip, _lines(text[-400:]))))
    return [*errors.values(), *([Error("", killed[0].strip())] if killed else [])]


def _windows(pieces: Iterable[str]) -> Iterator[tuple[str, int, int]]:
    """Stretches of text, each with the span that is its own. Around that span there is context."""
    text = ""
    start = 0
    for piece in pieces:
        for at in range(0, len(piece), 1 << 20):
            part = piece[at : at + (1 << 20)]
            text += unstyled(part)
            if len(text) > 1 << 19:
                yield text, start, len(text) - _AFTER
                text = text[-_OVERLAP:]
                start = _OVERLAP - _AFTER
    yield text, start, len(text)


def _places(
    text: str, wanted: Wanted, still: Callable[[str], bool], start: int, end: int
) -> Iterator[tuple[str, int]]:
    """Each match, as the phrase and its offset in `text`. Blocks keep that offset cheap to work out."""
    edges = range(start, end, 4096)
    blocks = [_squashed(text[edge : edge + 4096]) for edge in range(start, len(text), 4096)]
    squashed = b"".join(blocks)
    ends = list(itertools.accumulate(map(len, blocks)))
    groups = (group for prefix, group in wanted.groups.items() if len(group) == 1 or prefix in squashed)
    for phrase in filter(still, itertools.chain.from_iterable(groups)):
        at = -1
        resume = start
        for _ in range(_TRIES):
            at = squashed.find(wanted.keys[phrase], at + 1)
            if at < 0 or (block := bisect.bisect(ends, at)) >= len(edges):
                break
            begin = max(resume, edges[block])
            if (
                match := _loosely(phrase).search(text[begin : begin + 4400].translate(_QUOTES | {0: " "}))
            ) and begin + match.start() < end:
                resume = begin + match.start() + 1
                yield phrase, resume - 1


def _lines(text: str) -> list[str]:
    lines = text.translate(_QUOTES).replace("\r\n", "\n").replace("\r", "\n").split("\n")
    return [line[match.end() :] if (match := _PREFIX.match(line)) else line for line in lines]


def _terminal_width(lines: list[str]) -> int:
    """The column that they were cut at, or -1. The longest line of any text is not enough to go by."""
    lengths = [len(line) for line in lines]
    width = max(lengths)
    return width if width >= 40 and (lengths.count(width) > 1 or width in (79, 80, 119, 120)) else -1


def _begins_anew(line: str) -> bool:
    return bool(_RAISED.match(line.strip()) or _NEW_THOUGHT.match(line.strip()))


def _read(text: str, at: int, phrase: str, wanted: Wanted) -> Error | None:
    """The error whose message holds that offset, with the frames of the traceback above it."""
    begin = max(text.rfind(end, max(0, at - 600), at) + 1 or max(0, at - 600) for end in "\n\r")
    above = _lines(text[max(0, begin - _BEFORE) : begin])[:-1]
    lines = _lines(text[begin : at + _AFTER])
    if _SOURCE.match(lines[0].strip()):
        return None
    if phrase in _IN_A_FRAME:
        end = next((number for number, line in enumerate(lines) if _RAISED.match(line.strip())), 0)
        above = above + lines[:end]
        lines = lines[end:]
    width = _terminal_width([*above[-20:], *lines[:6]])
    for _ in range(2):  # the match may be in the second or third line of a wrapped message
        started = _begins_anew(lines[0])
        if (
            above
            and not started
            and (len(above[-1]) == width or _RAISED.match(above[-1].strip()))
            and "Caught " not in above[-1]
            and not above[-1].rstrip().endswith("failed.")
        ):
            lines.insert(0, above.pop())
    message = prose.without_prose(_joined(lines, width, wanted), phrase)
    raised = _RAISED.match(message)
    error = Error(raised[1], message[raised.end() :]) if raised else Error("", message)
    error = replace(error, progress=prose.progress_in(above))
    return _with_frames(error, above, width) if raised else error


def _joined(lines: list[str], width: int, wanted: Wanted) -> str:
    message = lines[0]
    for before, line in itertools.pairwise(lines[:5]):
        if not line.strip() and not message.rstrip().endswith(":"):
            break
        if (
            _begins_anew(line)
            or (len(before) != width and prose.SENTENCE.match(line.strip()))
            or before.rstrip().endswith("failed.")
        ):
            break
        message += line if len(before) == width else " " + line
    message, squashed = " ".join(message.split()), _squashed(message)
    for phrase, key in wanted.keys.items():
        if key in squashed and (core := phrase.strip(_LOOSE)).lower() not in message.lower():
            message = _loosely(phrase).sub(core.replace("\\", r"\\"), message)
    return message[:1500]


def _with_frames(error: Error, above: list[str], width: int) -> Error:
    """Back to the start of its traceback, or to the error before it."""
    pairs = itertools.pairwise([*above, "Error"])
    unwrapped = ""
    for line, after in pairs:
        is_wrapped = len(line) == width and not _begins_anew(after)
        unwrapped += line if is_wrapped else line + "\n"
    starts = [m.end() for m in re.finditer(r"Traceback \(most recent|^\s*[\w.]*Error: ", unwrapped, re.M)]
    section = unwrapped[starts[-1] if starts else 0 :]
    frames = []
    for match in _FRAME.finditer(section):
        file, line, function = next(match.groups()[at : at + 3] for at in (0, 3, 6) if match[at + 1])
        source = "".join(section[match.end() : match.end() + 300].split("\n")[1:2]).strip()
        frames.append(
            Frame(
                file.replace("\n", ""), int(line or 0), function, "" if source.startswith("File ") else source
            )
        )
    passed_on = _PASSED_ON.findall(_squashed(unwrapped[-len(section) - 200 :]))
    return replace(error, frames=tuple(frames[-60:]), worker=int(passed_on[-1]) if passed_on else None)
