"""Bring one guard's stderr into its cell, folded."""

from __future__ import annotations

import time

from nbguard.logs.fold import Folder
from nbguard.model.units import size
from nbguard.probes.stderr import StderrRelay
from nbguard.watch.setting import Surface


class HiddenOutput:
    def __init__(self, relay: StderrRelay | None, surface: Surface) -> None:
        self._relay, self._surface = relay, surface
        self.folder = Folder()

    def pass_on(self, final: bool = False) -> None:
        if (relay := self._relay) is None:
            return
        if final:
            relay.catch_up()
        now = time.monotonic()
        text = self.folder.feed(relay.read(), now)
        if final:
            text += self.folder.finish(now)
        if final and relay.skipped:
            text += f"[nbguard] {size(relay.skipped)} came too fast to show, and went to the terminal only.\n"
        if text:
            self._surface.print_hidden(text)
