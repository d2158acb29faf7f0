"""Places in a program: frames, threads and exceptions."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Literal

_MODULE_PATH = r".*/(?:site-packages|dist-packages|python3\.\d+t?|[Ll]ib)/(.+)\.py$"

# Whose code a frame is. "runtime" is Python, torch, Jupyter and nbguard, and "library" is any other package.
Origin = Literal["user", "library", "runtime"]


@dataclass(frozen=True)
class Excerpt:
    """One line of code, with a few lines around it."""

    place: str  # such as "Cell In[3], line 7, in train"
    line: int
    first_line: int  # the number of the first of `lines`
    lines: tuple[str, ...]

    @property
    def source(self) -> str:
        """The line itself."""
        numbered = dict(enumerate(self.lines, self.first_line))
        return numbered.get(self.line, "").strip()


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str
    source: str = ""
    origin: Origin = "runtime"
    label: str = ""  # what the user calls the file, such as "Cell In[3]"
    # The user's lines around this one, with their indentation. They begin at the line `context_start`.
    context: tuple[str, ...] = field(default=(), compare=False)
    context_start: int = field(default=0, compare=False)

    @property
    def place(self) -> str:
        """The file, line and function, such as "Cell In[3], line 7, in train"."""
        function = "" if self.function in ("", "<module>") else f", in {self.function}"
        return f"{self.label or self.file}, line {self.line}{function}"

    @property
    def quoted(self) -> str:
        """The place, followed by the line's source if that is known."""
        return f"{self.place}: {self.source}" if self.source else self.place

    @property
    def excerpt(self) -> Excerpt | None:
        """This line as a card shows it. It is None if the line is not the user's, or its text is unknown."""
        if self.origin != "user" or not self.source:
            return None
        if not self.context:
            return Excerpt(self.place, self.line, self.line, (self.source,))
        return Excerpt(self.place, self.line, self.context_start, self.context)

    @property
    def module(self) -> str:
        """The dotted name of the module, for a file of an installed package or of Python's own library."""
        match = re.search(_MODULE_PATH, self.file.replace("\\", "/"))
        return match[1].replace("/", ".") if match else ""

    def within(self, *parts: str) -> bool:
        """Return whether the path, written with forward slashes, contains any of `parts`."""
        path = self.file.replace("\\", "/")
        return any(part in path for part in parts)


Frames = tuple[Frame, ...]  # outermost first

# The "subject" is the thread whose wait matters, such as the cell's. A "service" thread is one of Jupyter's,
# torch's or our own.
Role = Literal["subject", "other", "service"]


@dataclass(frozen=True)
class Thread:
    """One thread. The last five fields come from /proc, and are empty where there is none."""

    name: str
    frames: Frames = ()
    role: Role = "other"
    native_id: int = 0
    holds_gil: bool = False  # only py-spy can tell
    state: str = ""  # R, S, D, T or t
    wchan: str = ""  # the operating system's function that it sleeps in
    timed: bool | None = None  # its wait for a lock has a deadline
    private: bool | None = None  # only its own process can release the lock that it waits for
    exposed: bool = False  # a process that is no descendant of the kernel's could end its wait


@dataclass(frozen=True)
class Error:
    kind: str  # the name of the exception's class; empty for a dead process's last output
    message: str
    frames: Frames = ()
    worker: int | None = None  # set when torch passed it on from that worker
    cause: Error | None = None
    progress: tuple[int, ...] = ()  # in a log: the last count of batches above it, and their total

    @property
    def text(self) -> str:
        return ": ".join(filter(None, (self.kind, self.message)))

    @property
    def full_text(self) -> str:
        """The text of this error and of each of its causes, one to a line."""
        if self.cause is None:
            return self.text
        return f"{self.text}\n{self.cause.full_text}"


def own_frame(frames: Frames) -> Frame | None:
    """Return the innermost frame that the user wrote, or else the innermost that is in a library."""
    for origin in ("user", "library"):
        for frame in reversed(frames):
            if frame.origin == origin:
                return frame
    return None


def worker_frames(frames: Frames) -> Frames:
    """Return a worker's stack without the kernel's frames, which fork copies in above its own."""
    starts = [index for index, frame in enumerate(frames) if frame.function == "_worker_loop"]
    if not starts:
        starts = [index for index, frame in enumerate(frames) if _starts_a_process(frame)]
    return frames[starts[-1] :] if starts else frames


def _starts_a_process(frame: Frame) -> bool:
    return frame.function == "_bootstrap" and frame.within("/process.py")
