"""What a process wrote as it died."""

from __future__ import annotations

import re

from nbguard.logs.tracebacks import parse_dump, unstyled
from nbguard.model.code import Frames

_DEVICE_ASSERT = re.compile(r"thread: ?\[[\d, ]+\] Assertion .* failed|\[CUDA_KERNEL_ASSERT\]")
_FATAL = re.compile(r"(?:Fatal Python error|Windows fatal exception): ([^\r\n]*)")
_NAMES = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
    "Floating point exception": "SIGFPE",
    "Floating-point exception": "SIGFPE",
    "access violation": "STATUS_ACCESS_VIOLATION",
    "stack overflow": "STATUS_STACK_OVERFLOW",
}
# Native and Python stack frames, and progress bars.
_CLUTTER = re.compile(r"\s*(frame #\d|<omitting|File \"|Extension modules)|.*(most recent call first|\d+%\|)")
_MOST_LINES = 6
_LONGEST = 400


def fault_in(text: str) -> tuple[str, Frames] | None:
    """The name and the stack of the last fault that faulthandler reported."""
    reports = list(_FATAL.finditer(text))
    if not reports:
        return None
    frames = next((frames for current, frames in parse_dump(text[reports[-1].end() :]) if current), ())
    return _NAMES.get(reports[-1][1].strip(), ""), frames


def last_words(text: str) -> tuple[str, ...]:
    text = unstyled(text).replace("\r\n", "\n")
    whole = (line.rpartition("\r")[2].strip("\0 ") for line in text.split("\n"))
    lines = (assert_in(line) or line[:_LONGEST] for line in whole)
    kept = list(dict.fromkeys(line for line in lines if line.strip() and not _CLUTTER.match(line)))
    # A C++ exception gives its reason first, and advice after it.
    start = next((at for at, line in enumerate(kept) if line.startswith("terminate called")), len(kept))
    start = max(0, min(start - 2, len(kept) - _MOST_LINES))
    return tuple(kept[start : start + _MOST_LINES])


def assert_in(line: str) -> str:
    """A device-side assert's file and expression, without the template and the thread between them."""
    if "Assertion" not in line or not _DEVICE_ASSERT.search(line := line[-4000:]):
        return ""
    file = re.search(r"[\w.]{1,80}\.(?:cuh?|py|h):\d+", line)
    return f"{file[0] + ': ' if file else ''}{line[line.index('Assertion') :].strip()}"[:_LONGEST]
