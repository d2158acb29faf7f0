"""Carry out what the sidebar and the command line ask of a running guard."""

from __future__ import annotations

import time
from collections.abc import Callable

from nbguard.model.evidence import Evidence
from nbguard.record.mailbox import Letter, Mailbox
from nbguard.views import text

STACKS_S = 3.0


def has_stacks(evidence: Evidence) -> bool:
    workers = [w.process for loader in evidence.loaders for w in loader.workers if not w.ended]
    return all(process.subject and process.subject.frames for process in (evidence.kernel, *workers))


class Commands:
    def __init__(self, mailbox: Mailbox, actions: dict[str, Callable[[], tuple[bool, str]]]) -> None:
        """Each action gives whether it was done, and a sentence for the user."""
        self._mailbox, self._actions = mailbox, actions
        self._awaiting_stacks: list[tuple[Letter, float]] = []

    @property
    def wants_stacks(self) -> bool:
        return bool(self._awaiting_stacks)

    @property
    def has_mail(self) -> bool:
        return self.wants_stacks or not self._mailbox.is_empty()

    def serve(self, evidence: Evidence) -> None:
        now = time.monotonic()
        for letter, since in list(self._awaiting_stacks):
            if has_stacks(evidence) or now - since > STACKS_S:
                self._awaiting_stacks.remove((letter, since))
                self._mailbox.answer(letter, True, text.stacks(evidence))
        for letter in self._mailbox.collect():
            if letter.command == "stacks":
                self._awaiting_stacks.append((letter, now))
            elif action := self._actions.get(letter.command):
                self._mailbox.answer(letter, *action())
            else:
                self._mailbox.answer(letter, False, "This kernel's nbguard is too old for that command.")
