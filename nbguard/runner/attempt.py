"""One pass over the notebook from its top, in one new kernel.

nbclient runs each cell in a task. Meanwhile this looks after it: it shows the progress, writes the output,
passes on an order to end, and kills a kernel that cannot end by itself.
"""

from __future__ import annotations

import asyncio
import signal
import time
from collections.abc import Callable, Coroutine
from dataclasses import replace
from pathlib import Path
from typing import Any

from nbclient.exceptions import CellExecutionError, DeadKernelError

from nbguard.checkpoint.storage.store import DEFAULT_FOLDER
from nbguard.model.report import Report, Stop
from nbguard.run import unattended
from nbguard.runner.client import Client
from nbguard.runner.document import Document
from nbguard.runner.files import Source
from nbguard.runner.kernel import Kernel
from nbguard.runner.orders import Orders
from nbguard.runner.outcome import BadUsage, ExitCode, Outcome
from nbguard.runner.retries import Reach, is_a_passing_hang, is_a_workers_death, latest_checkpoint
from nbguard.runner.terminal import Terminal

_POLL_S = 0.1
_LOOK_EVERY_S = 1.0
_FOLLOW_EVERY_S = 5.0
_START_S = 600.0  # a cluster's file system can be that slow
_KILLED_S = 10.0  # for a killed kernel to go. One that waits for a lost disk does not
# For a kernel to close its files and run its exit handlers. Jupyter sends SIGTERM after half of it.
_SHUTDOWN_S = 20.0
_EARLY_SHUTDOWN_S = 5.0
# How long a cell has to end, once it is told to. One that trains has a step and a checkpoint to finish.
_GRACE_S = 10.0
_TRAINING_GRACE_S = {ExitCode.OUT_OF_TIME: 180.0, ExitCode.TERMINATED: 60.0, ExitCode.INTERRUPTED: 30.0}
_COMMANDS = {ExitCode.OUT_OF_TIME: unattended.OUT_OF_TIME, ExitCode.TERMINATED: unattended.TERMINATED}
# The first import fails with an nbguard that is too old for the runner. Neither makes a variable.
_LOAD = "__import__('nbguard.runner'); get_ipython().extension_manager.load_extension('nbguard')"
_PYTHON = "__import__('sys').executable"


class Attempt:
    def __init__(
        self,
        source: Source,
        document: Document,
        kernel: Kernel,
        orders: Orders,
        terminal: Terminal,
        timeout: float | None,
        save: Callable[[], object],
    ) -> None:
        self._source = source
        self._document = document
        self._kernel = kernel
        self._orders = orders
        self._terminal = terminal
        self._timeout = timeout
        self._save = save
        self._client = Client(document.notebook, kernel.manager)
        self._cell = -1
        self._cell_began = time.time()
        self._report: Report | None = None  # the running cell's latest
        self._earlier_run = ""  # names the guard of the cell before
        self._looked_at = 0.0
        self._followed_at = 0.0
        self._told: ExitCode | None = None  # the order that the cell has been given
        self._told_at = 0.0
        self._killed_at: float | None = None
        self.reach = Reach(-1)

    async def run(self) -> Outcome:
        patience = 0.0
        try:
            await self._kernel.start()
            outcome = await self._run_cells()
            if self._cell >= 0 and self._killed_at is None:
                patience = _SHUTDOWN_S if outcome.code is ExitCode.FINISHED else _EARLY_SHUTDOWN_S
            if outcome.may_retry:
                self.reach = self._how_far(outcome.report)
            return outcome
        finally:
            await self._kernel.close(patience)

    async def _run_cells(self) -> Outcome:
        try:
            await self._look_after(self._prepare())
            for index in self._document.code_cells:
                if ending := self._orders.ending:
                    return Outcome(
                        ending, f"{self._orders.words(ending)}, before {self._name(index)}.", index
                    )
                await self._run_cell(index)
                if self._told is ExitCode.INTERRUPTED or self._has_caught_the_order():
                    return self._on_order()
        except CellExecutionError as error:
            return self._on_order() if self._was_cut_short(error) else self._on_error(error)
        except DeadKernelError:
            return self._on_death()
        return Outcome(ExitCode.FINISHED)

    async def _prepare(self) -> None:
        """Wait for the kernel to start, and load nbguard in it."""
        kernel = self._kernel
        self._client.kc = kernel.client
        try:
            await kernel.client.wait_for_ready(_START_S)
        except RuntimeError:
            if kernel.exit_code is None:
                raise BadUsage(f"The kernel {kernel.name!r} does not answer.\n{kernel.last_words}") from None
            raise DeadKernelError from None
        info = await self._reply_to(kernel.client.kernel_info())
        self._document.notebook.metadata["language_info"] = info["language_info"]
        loading = await self._reply_to(kernel.client.execute(_LOAD, silent=True, stop_on_error=False))
        if loading["status"] != "ok":
            request = kernel.client.execute("", silent=True, user_expressions={"python": _PYTHON})
            answer = (await self._reply_to(request)).get("user_expressions", {}).get("python", {})
            python = answer.get("data", {}).get("text/plain", "'python'")[1:-1].replace("\\\\", "\\")
            raise BadUsage(
                f"The notebook's kernel {kernel.name!r} cannot load nbguard "
                f"({loading.get('ename')}: {loading.get('evalue')}). "
                f'Install or upgrade nbguard in its Python, which is "{python}".'
            )

    async def _reply_to(self, request: str) -> Any:
        reply = await self._client.async_wait_for_reply(request)
        assert reply is not None  # since there is no time limit
        return reply["content"]

    async def _run_cell(self, index: int) -> None:
        cell = self._document.notebook.cells[index]
        self._cell = index
        self._cell_began = time.time()
        self._report = None
        self._client.report = None
        earlier, _ = self._kernel.look()
        self._earlier_run = earlier.run if earlier else ""
        options = {"timeout": self._timeout} if self._timeout else {}
        metadata = {"cellId": self._source.ids[index], unattended.METADATA: options}
        self._kernel.client.session.metadata = metadata
        self._document.is_changed = True
        if cell.source.strip():
            self._terminal.begin_cell(self._name(index), cell.source)
        try:
            await self._look_after(self._client.async_execute_cell(cell, index))
        finally:
            self._document.is_changed = True
            self._take_last_report()

    def _take_last_report(self) -> None:
        """Take the report of a cell that has ended. A cell may hide its card, so the record counts too."""
        recorded, _ = self._kernel.look()
        for report in (self._client.report, recorded):
            if report and report.state not in ("running", "frozen") and not self._is_earlier(report):
                self._report = report
                self._terminal.show(report)
                return

    def _is_earlier(self, report: Report) -> bool:
        return bool(report.run) and report.run == self._earlier_run

    def _name(self, index: int) -> str:
        return self._document.name_of(index) if index >= 0 else "the kernel's start"

    # While a cell runs

    async def _look_after(self, work: Coroutine[Any, Any, object]) -> None:
        task = asyncio.ensure_future(work)
        try:
            while not (await asyncio.wait([task], timeout=_POLL_S))[0]:
                await self._tick()
                if self._killed_at and time.monotonic() - self._killed_at > _KILLED_S:
                    raise DeadKernelError
            task.result()
        finally:
            task.cancel()

    async def _tick(self) -> None:
        now = time.monotonic()
        ending = self._orders.ending
        is_new = ending is not self._told
        if ending and is_new:
            await self._tell(ending)
        if self._orders.interrupts > 1:
            await self._kill()
        if now - self._followed_at >= _FOLLOW_EVERY_S:
            self._followed_at = now
            self._kernel.follow_children()
        if self._killed_at is None and (is_new or now - self._looked_at >= _LOOK_EVERY_S):
            self._looked_at = now
            await self._look()
        self._document.is_changed |= self._client.has_news
        self._client.has_news = False
        if self._document.is_due:
            self._save()

    async def _tell(self, ending: ExitCode) -> None:
        self._told = ending
        self._told_at = time.monotonic()
        if self._cell < 0:
            await self._kill()
        elif ending is ExitCode.INTERRUPTED:
            self._terminal.say("Interrupting the cell. Press Ctrl-C again to end it at once.")
            await self._kernel.interrupt()
        else:
            self._terminal.say(f"{self._orders.words(ending)}. Stopping the cell.")
            if self._kernel.record() is None:  # so it has no mailbox
                await self._kernel.interrupt()

    async def _look(self) -> None:
        recorded, silent_for = self._kernel.look()
        if recorded and self._is_earlier(recorded):
            recorded = None
        report = self._report = recorded or self._client.report or self._report
        if report:
            self._terminal.show(report)
        is_frozen = report is not None and report.state == "frozen"
        if self._told:
            if self._told in _COMMANDS:
                self._kernel.ask(_COMMANDS[self._told])
            grace = _TRAINING_GRACE_S[self._told] if report and report.trains else _GRACE_S
            if is_frozen or time.monotonic() - self._told_at > grace:
                await self._kill()
        elif is_frozen:
            options = self._kernel.options()
            timeout = options.get("timeout")
            if timeout and silent_for >= timeout and not options.get("observe"):
                await self._kill()

    async def _kill(self) -> None:
        if self._killed_at is None:
            self._killed_at = time.monotonic()
            self._kernel.follow_children()
            await self._kernel.kill()

    # When it has ended early

    def _stop(self) -> Stop | None:
        return self._report.stop if self._report else None

    def _has_caught_the_order(self) -> bool:
        return self._told is not None and self._stop() is not None

    def _was_cut_short(self, error: CellExecutionError) -> bool:
        """Whether the error comes from an order to end, and is not the cell's own.

        A scheduler's SIGTERM also reaches the workers, whose death can raise anything.
        """
        ending = self._orders.ending
        if ending is ExitCode.OUT_OF_TIME:
            return self._stop() is not None or error.ename in ("TrainingStopped", "KeyboardInterrupt")
        return ending is not None

    def _on_order(self, report: Report | None = None) -> Outcome:
        ending = self._orders.ending
        assert ending is not None
        words = f"{self._orders.words(ending)}, in {self._name(self._cell)}."
        if self._killed_at and self._cell >= 0:
            words += " The cell did not stop, so its kernel was killed."
        elif stop := self._stop():
            words += f" {stop.advice}"
        return Outcome(ending, words.strip(), self._cell, report=report or self._report)

    def _on_error(self, error: CellExecutionError) -> Outcome:
        name = self._name(self._cell).capitalize()
        report = self._report if self._report and self._report.state != "running" else None
        stop = self._stop() if report and report.state == "stopped" else None
        if report and is_a_workers_death(report):
            words = f"{name} lost a worker: {report.findings[0].title}."
            return Outcome(ExitCode.FAILED, words, self._cell, may_retry=True, report=report)
        if report and is_a_passing_hang(report):
            words = f"{name} hung, and --timeout has ended it: {error.evalue[:300].removesuffix('.')}."
            return Outcome(ExitCode.FAILED, words, self._cell, may_retry=True, report=report)
        if stop and stop.reason == "max-time":
            return Outcome(ExitCode.OUT_OF_TIME, f"{name} is out of time. {error.evalue}", self._cell)
        words = f"{name} failed with {error.ename}: {error.evalue[:1000]}".removesuffix(": ")
        return Outcome(
            ExitCode.FAILED, words, self._cell, report=report if report and report.alarms else None
        )

    def _on_death(self) -> Outcome:
        kernel = self._kernel
        name = self._name(self._cell)
        ending = self._orders.ending
        if ending and self._cell < 0:
            return self._on_order()
        if ending and self._killed_at:
            state: Any = "interrupted" if ending is ExitCode.INTERRUPTED else "stopped"
            return self._on_order(replace(self._report or Report(), state=state))
        if ending is ExitCode.TERMINATED and kernel.exit_code == -signal.SIGTERM:  # a scheduler sent both
            self._report = _as_terminated(kernel.post_mortem())
            return self._on_order()
        if ending:
            return self._on_order(kernel.post_mortem())
        if self._killed_at and self._report:
            words = f"The kernel froze in {name}, and --timeout has ended it."
            return Outcome(ExitCode.FAILED, words, self._cell, may_retry=True, report=self._report)
        if self._cell < 0 and (kernel.exit_code or 0) >= 0:
            raise BadUsage(f"The kernel {kernel.name!r} ended as it started.\n{kernel.last_words}")
        if kernel.exit_code == 0 and kernel.record() is None:
            return Outcome(ExitCode.FAILED, f"The notebook shut its kernel down, at {name}.", self._cell)
        report = kernel.post_mortem()
        words = f"The kernel died in {name}: {report.findings[0].title}."
        return Outcome(ExitCode.FAILED, words, self._cell, may_retry=True, report=report)

    def _how_far(self, report: Report | None) -> Reach:
        folder = self._source.path.parent
        roots = {folder / DEFAULT_FOLDER}
        if chosen := self._kernel.options().get("checkpoint_dir"):
            roots.add(folder / Path(chosen).expanduser())
        checkpoint = report.checkpoint if report else None
        if checkpoint and checkpoint.folder:
            roots.add(Path(checkpoint.folder).parent.parent)
        step, run = latest_checkpoint(roots, self._source.path, self._cell_began)
        return Reach(self._cell, step, run, has_resumed=bool(checkpoint and checkpoint.resumed_at))


def _as_terminated(death: Report) -> Report:
    """Return the report on a death by SIGTERM as that of a stop, since the runner knows its cause."""
    advice = "There is no checkpoint of this cell."
    if death.checkpoint and death.checkpoint.at:
        advice = f"A checkpoint holds the training up to {death.checkpoint.place}."
    stop = Stop("terminated", "Stopped, because the whole job got SIGTERM.", advice)
    return replace(death, findings=(), state="stopped", stop=stop)
