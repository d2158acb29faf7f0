"""The error of a resume that is refused."""

from __future__ import annotations

AFRESH = "To start from the beginning, use --checkpoint in place of --resume."


class CheckpointError(Exception):
    """nbguard will not resume. The checkpoint is as it was."""

    __module__ = "nbguard"

    def _render_traceback_(self) -> list[str]:
        return [f"\x1b[31mCheckpointError\x1b[39m: {self}"]


class Damaged(Exception):
    """A file's content is wrong. One that cannot be read at all raises OSError."""
