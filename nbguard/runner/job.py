"""A whole run of `nbguard run`: one attempt after another, until one of them ends it."""

from __future__ import annotations

import argparse
import sys
import time

from jupyter_core.utils import run_sync

from nbguard.hooks.installer import Installer
from nbguard.model.units import counted, duration
from nbguard.runner import files
from nbguard.runner.attempt import Attempt
from nbguard.runner.document import Document
from nbguard.runner.family import Family
from nbguard.runner.kernel import Kernel, kernel_name
from nbguard.runner.orders import Orders
from nbguard.runner.outcome import ExitCode, Outcome
from nbguard.runner.retries import Retries, seems_to_resume
from nbguard.runner.terminal import Terminal
from nbguard.views import text

_NO_RESUME = (
    "No cell has --resume, so after a crash the training would start from the beginning. "
    "To go on from a checkpoint, put %%guarded_train --resume at the top of the training cell."
)
# For a companion to finish telling of its kernel's end. It usually leaves within a second.
_COMPANION_S = 20.0
_COMPANION_AFTER_A_SIGNAL_S = 3.0


class Job:
    def __init__(self, options: argparse.Namespace, began: float) -> None:
        self._source = files.read(options.notebook)
        self._document = Document(self._source, files.output_path(self._source.path, options.output))
        self._kernel_name = kernel_name(self._source)
        self._timeout: float | None = options.timeout
        self._began = began
        self._orders = Orders(began, options.max_time)
        self._retries = Retries(options.retries)
        self._family = Family()
        self._terminal = Terminal(sys.stdout)
        self._write_error = ""  # why the output could not be written, the last time

    def run(self) -> ExitCode:
        hooks = Installer()
        try:
            self._orders.listen(hooks)
            self._begin()
            return self._conclude(self._attempts())
        finally:
            is_signalled = self._orders.ending in (ExitCode.INTERRUPTED, ExitCode.TERMINATED)
            self._family.end_all(_COMPANION_AFTER_A_SIGNAL_S if is_signalled else _COMPANION_S)
            hooks.remove()

    def _begin(self) -> None:
        document = self._document
        files.check_writable(document.path)
        self._terminal.say(f"Running {self._source.path}. The output goes to {document.path}")
        if not any(seems_to_resume(document.notebook.cells[index].source) for index in document.code_cells):
            self._terminal.say(_NO_RESUME)

    def _attempts(self) -> Outcome:
        while True:
            attempt = Attempt(
                source=self._source,
                document=self._document,
                kernel=Kernel(self._kernel_name, self._source.path, self._family),
                orders=self._orders,
                terminal=self._terminal,
                timeout=self._timeout,
                save=self._save,
            )
            outcome: Outcome = run_sync(attempt.run)()
            if not outcome.may_retry:
                return outcome
            if ending := self._orders.ending:
                words = f"{outcome.words} {self._orders.words(ending)}."
                return Outcome(ending, words, outcome.cell, report=outcome.report)
            if not self._retries.allow_another(attempt.reach):
                words = f"{outcome.words} {self._giving_up()}"
                return Outcome(ExitCode.FAILED, words, outcome.cell, report=outcome.report)
            why = f"{outcome.words} Retry {self._retries.made} runs from the top, in a new kernel."
            self._terminal.say(why)
            self._document.begin_again(outcome.cell, why, outcome.report)
            self._save()

    def _giving_up(self) -> str:
        if not self._retries.made:
            return "There is no retry, since --retries is 0."
        return f"Gave up, since {counted(self._retries.in_vain, 'retry', 'retries')} in a row got no further."

    def _save(self) -> None:
        """Write the output. A full disk must not end the training, so a failure is only told, once."""
        try:
            self._document.write()
            self._write_error = ""
        except OSError as error:
            if not self._write_error:
                self._terminal.say(f"The output cannot be written for now: {error.strerror}.")
            self._write_error = error.strerror or str(error)

    def _conclude(self, outcome: Outcome) -> ExitCode:
        say = self._terminal.say
        if outcome.code is ExitCode.FINISHED:
            words = f"Finished in {duration(time.monotonic() - self._began)}"
            if self._retries.made:
                words += f", after {counted(self._retries.made, 'retry', 'retries')}"
            say(f"{words}.")
        else:
            self._document.conclude(outcome.cell, outcome.words, outcome.report)
            if outcome.code is ExitCode.FAILED and outcome.report:
                say(text.render(outcome.report))
            say(outcome.words)
        self._save()
        if self._write_error:
            say(f"The output {self._document.path} is not complete: {self._write_error}.")
            return outcome.code or ExitCode.FAILED
        say(f"The output is in {self._document.path}")
        return outcome.code
