"""The training's progress, for the many readers that must not change the tap."""

from __future__ import annotations

from typing import Protocol

from nbguard.loader.track import Track


class Progress(Protocol):
    @property
    def delivered(self) -> int:
        """The batches that all loaders have given to the cell."""

    @property
    def steps(self) -> int:
        """The calls of backward()."""

    @property
    def tracks(self) -> list[Track]:
        """One for each loader that was used lately, or has workers."""
