"""Turn a stream of stderr into what is worth showing in a cell.

A message is a line, or a whole traceback. A flood is cut, because some hundreds of lines can freeze
JupyterLab. Unless it is to be `verbatim`, an exact repeat is shown once, and known noise only counted.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

from nbguard.logs.last_words import assert_in
from nbguard.logs.tracebacks import HEADER, parse_tracebacks, unstyled
from nbguard.model.code import Error
from nbguard.model.units import counted

_OPENERS = (HEADER, "Exception ignored")
_NOISE = re.compile(
    r"AssertionError: can only test a child process"
    r"|^huggingface/tokenizers: The current process just got forked"
    r"|^To disable this warning, you can either:"
    r"|^\s- Avoid using `tokenizers` before the fork"
    r"|^\s- Explicitly set the environment variable TOKENIZERS_PARALLELISM",
    re.MULTILINE,
)
# What differs between two printings of the same message.
_INCIDENTAL = re.compile(r"0x[0-9a-fA-F]{6,}|(?:block|thread): \[[\d,]+\]|\bpid:? \d+|Process-\d+")
_NUMBERS = re.compile(r"\d+")
_HOLD_S = 0.3  # for the rest of a line or traceback
_LONGEST = 8000  # characters of one message
_MOST_KINDS = 5000  # of message that are remembered
_MOST_ERRORS = 20
_MOST_ASSERTS = 4
_MOST_TALLIES = 10


@dataclass
class _Allowance:
    """A token bucket: `burst` lines at once, and `rate` a second after that."""

    burst: float
    rate: float
    spent: float = 0
    at: float = 0

    def take(self, lines: int, now: float) -> bool:
        self.spent = max(0.0, self.spent - (now - self.at) * self.rate)
        self.at = now
        if self.spent >= self.burst:
            return False
        self.spent += lines
        return True


class RepeatFolder:
    def __init__(self) -> None:
        self.verbatim = False
        self.noise = 0
        self.errors: list[Error] = []  # the first few distinct tracebacks
        self.asserts: list[str] = []  # and device-side asserts
        self.timeouts: list[str] = []  # and NCCL's, which pages of C++ frames follow
        self.tail = ""  # unfolded
        self._partial = ""
        self._mid_line = False  # the start of the current line has been shown
        self._traceback: list[str] = []
        self._heard = 0.0
        self._repeats: dict[str, int] = {}
        self._alike: dict[str, _Allowance] = {}  # for lines that differ only in their numbers
        self._all = _Allowance(burst=400, rate=20)
        self._cut = 0

    def feed(self, text: str, now: float) -> str:
        """The part of `text` to show now. Call it with "" as time passes, to release what is held."""
        shown = []
        if text:
            self._heard = now
            self.tail = (self.tail + text)[-_LONGEST:]
            *lines, self._partial = (self._partial + text.replace("\0", "")).replace("\r\n", "\n").split("\n")
            shown += [self._line(line + "\n", now) for line in lines]
        if now - self._heard >= _HOLD_S or "\r" in self._partial[:-1] or len(self._partial) > _LONGEST:
            shown.append(self._release(now))
        return "".join(shown)

    def finish(self, now: float) -> str:
        """Whatever is still held, and a tally of what was folded."""
        shown = self._release(now)
        repeats = sorted(((n, text) for text, n in self._repeats.items() if n), key=lambda pair: -pair[0])
        tallies = [
            f"[nbguard] Repeated {counted(n, 'more time')}: {_excerpt(text)}\n"
            for n, text in repeats[:_MOST_TALLIES]
        ]
        if others := self._cut + sum(n for n, _ in repeats[_MOST_TALLIES:]):
            tallies.append(f"[nbguard] {counted(others, 'more message')} went to the terminal only.\n")
        return shown + ("\n" if tallies and self._mid_line else "") + "".join(tallies)

    def _release(self, now: float) -> str:
        shown = self._end_traceback(now)
        partial = self._partial
        self._partial = ""
        return shown + self._fragment(partial, now)

    def _fragment(self, text: str, now: float) -> str:
        """Part of a line. A progress bar redraws itself this way, so it is never a repeat."""
        if not text:
            return ""
        redrawn = text.rstrip("\r\n").rfind("\r")
        ends = text.endswith("\n")
        text = _clip(text[max(redrawn, 0) :])
        if not self._all.take(ends + len(text) // 400, now):
            self._cut += ends
            return ""
        self._mid_line = not ends
        return text

    def _line(self, line: str, now: float) -> str:
        if self._mid_line or "\r" in line:
            return self._end_traceback(now) + self._fragment(line, now)
        if line.startswith(_OPENERS):
            announced = len(self._traceback) == 1 and line.startswith(HEADER)
            shown = "" if announced else self._end_traceback(now)
            self._traceback.append(line)
            return shown
        if not self._traceback:
            return self._message(line, now)
        self._traceback.append(line)
        return "" if line.startswith(" ") and len(self._traceback) < 400 else self._end_traceback(now)

    def _end_traceback(self, now: float) -> str:
        text = "".join(self._traceback)
        self._traceback = []
        return self._message(text, now) if text else ""

    def _message(self, text: str, now: float) -> str:
        noise = _NOISE.search(unstyled(text))
        if noise and not self.verbatim:
            self.noise += 1
            return ""
        if text.isspace() and not self.verbatim:
            return text if self._alike.setdefault("", _Allowance(20, 1)).take(1, now) else ""
        if len(self.asserts) < _MOST_ASSERTS and (words := assert_in(text)) and words not in self.asserts:
            self.asserts.append(words)
        if len(self.timeouts) < _MOST_ERRORS and "caught collective operation timeout" in text:
            self.timeouts.append(unstyled(text).strip()[:400])
        text = _clip(text)
        key = _INCIDENTAL.sub("…", text)
        again = key in self._repeats
        if again and not self.verbatim:
            self._repeats[key] += 1
            return ""
        if HEADER in text and not (again or noise) and len(self.errors) < _MOST_ERRORS:
            self.errors += parse_tracebacks(text)
        if len(self._alike) > _MOST_KINDS:
            self._alike.clear()
        alike = self._alike.setdefault(_NUMBERS.sub("#", key)[-200:], _Allowance(burst=100, rate=5))
        lines = text.count("\n") + len(text) // 400
        if not ((self.verbatim or alike.take(lines, now)) and self._all.take(lines, now)):
            self._cut += 1
            return ""
        if len(self._repeats) < _MOST_KINDS:
            self._repeats.setdefault(key, 0)
        return text


def _clip(text: str) -> str:
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST // 2]} … {text[-_LONGEST // 2 :]}"


def _excerpt(message: str) -> str:
    """Enough to recognise the message above, without printing it a second time."""
    last = unstyled(message).strip().rpartition("\n")[2]
    return last[: min(32, len(last) // 2)] + "…"
