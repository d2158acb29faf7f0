"""The magics, and the hooks that tie a guard to the start and end of its cell.

The rest of nbguard is imported when it is first needed, so that `%load_ext` is quick.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from IPython.core.error import UsageError

from nbguard.hooks import registry
from nbguard.hooks.installer import Installer
from nbguard.notebook import compat, flags, identity, transform
from nbguard.notebook.config import NbGuard, in_kernel
from nbguard.notebook.loop_rewriter import LoopRewriter
from nbguard.notebook.swallowed import CompileWatcher, RunningCell
from nbguard.record.place import may_hold_news
from nbguard.run import current as process
from nbguard.run import interrupts
from nbguard.run.interrupts import uninterrupted

if TYPE_CHECKING:
    from nbguard.notebook.session import Session

_USAGE = (
    f"Usage: %nbguard auto {flags.SYNOPSIS} | off | scan NAME | save [PATH] | "
    "runs [delete RUN] | notify [add | test | remove] | report | doctor | free | help CODE"
)


class _CellPlace(NamedTuple):
    """Which running cell is meant. %%capture and %run nest one cell inside another."""

    thread: int
    depth: int


class _Unloaded(NamedTuple):
    """The last extension that was unloaded.

    %reload_ext loads a new one in the same cell, which takes over its settings.
    """

    execution_count: int
    extension: Extension


_extension: Extension | None = None
_unloaded: _Unloaded | None = None


class Extension:
    """nbguard in one shell, from %load_ext to %unload_ext."""

    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self.config = NbGuard(parent=shell)
        self._auto_flags: dict[str, Any] = {}
        self._told = False  # whether the last kernel's death has been looked for
        self._hooks = Installer()
        self._stderr = compat.stderr_of(shell)  # now, before a later cell can redirect it
        self._cells: dict[int, list[RunningCell]] = {}  # each thread's running cells, outermost first
        self._requests: dict[int, str] = {}  # the id of each thread's latest execute request
        self._owner: _CellPlace | None = None  # the cell that started the running guard
        self._transformer = transform.make_transformer(shell.input_transformer_manager.transform_cell)
        self._rewriter = LoopRewriter(shell, _running_plan)
        self._events: dict[str, Callable[..., None]] = {
            "pre_run_cell": self._before_cell,
            "post_run_cell": self._after_cell,
            "post_execute": self._after_execute,
        }
        self._magics = (
            ("cell", "guarded_train", self.guarded_train),
            ("line", "guarded_train", self._misplaced),
            ("line", "%guarded_train", self._not_first),  # what IPython makes of it below a comment
            ("line", transform.START, self._start),
            ("line", "nbguard", self.nbguard),
        )

    @functools.cached_property
    def session(self) -> Session:
        from nbguard.notebook.session import Session

        return Session(self.shell, self.config, self._stderr, self._rewriter.plan)

    def register(self) -> None:
        shell = self.shell
        install = self._hooks.install
        install(registry.CONFIGURABLES, shell, "configurables", self.config)
        cleanup = shell.input_transformer_manager, "cleanup_transforms"
        install(registry.INPUT_TRANSFORMER, *cleanup, self._transformer, first=True)
        install(registry.AST_TRANSFORMER, shell, "ast_transformers", self._rewriter)
        install(registry.AST_TRANSFORMER, shell, "ast_transformers", CompileWatcher(lambda: self._running))
        for event, callback in self._events.items():
            install(registry.CELL_EVENTS, shell, event, callback)
        for kind, name, function in self._magics:
            install(registry.MAGICS, shell.magics_manager.magics[kind], name, function)

    def unregister(self) -> None:
        try:
            if "session" in vars(self):
                self.session.close()
        finally:
            self._hooks.remove()

    def take_over_from(self, former: Extension) -> None:
        self._auto_flags = former._auto_flags
        self._told = former._told
        for name in self.config.trait_names(config=True):
            self.config.set_trait(name, getattr(former.config, name))

    @property
    def _running(self) -> list[RunningCell]:
        return self._cells.setdefault(threading.get_ident(), [])

    @property
    def cell_source(self) -> str:
        return self._running[-1].source if self._running else ""

    def _begin(self, given: dict[str, Any], always: bool) -> None:
        """Start a guard for the running cell, or give these options to the one that guards it already."""
        here = self._here()
        if process.guard is None:
            self._owner = here
        elif self._owner is None or self._owner.thread != here.thread:
            if always:
                print("nbguard is busy with another cell, so this one runs unguarded.", file=sys.stderr)
            return
        if identity.is_a_rerun(self.shell):
            given = given | {"workers": 0, "rerun": True}
            always = True
        given = (identity.options_of_runner(self.shell) or {}) | given
        guard = self.session.begin(self.config.options(**given), self.cell_source, always)
        guard.begin()

    def _here(self) -> _CellPlace:
        """Return the place of the running cell. The body of a %%capture counts as its whole cell."""
        depth = len(self._running)
        while depth and self._running[depth - 1].is_a_body:
            depth -= 1
        return _CellPlace(threading.get_ident(), depth)

    def _end_if_owner(self, error: BaseException | None) -> None:
        if self._owner == _CellPlace(threading.get_ident(), len(self._running)):
            self.session.end(error)
            self._owner = None

    def _end_abandoned_cells(self) -> None:
        """End the cells of earlier requests that still count as running.

        An interrupt that lands in IPython's own code makes it skip the event that ends a cell.
        """
        thread = threading.get_ident()
        request = identity.request_of(self.shell)
        if not request or request == self._requests.get(thread):
            return
        while self._running:
            self._stop_recording()
            self._end_if_owner(KeyboardInterrupt())
            self._running.pop()
        self._requests[thread] = request

    @uninterrupted
    def _before_cell(self, info: Any) -> None:
        self._end_abandoned_cells()
        outer = self._running[-1] if self._running else None
        self._running.append(RunningCell.begin(str(info.raw_cell), outer))
        process.note_earlier_error()
        self.tell_of_last_kernel()
        if self._guards_this_cell() and process.guard is None:
            self._begin(self._auto_flags, always=False)
        elif self._is_outermost() and self.config.record_every_cell and in_kernel(self.shell):
            source = self.cell_source
            if compat.is_the_users(self.shell) and not transform.split(source.splitlines(keepends=True)):
                self.session.record(source)

    def _guards_this_cell(self) -> bool:
        """Whether the cell gets a guard before its first line."""
        if identity.options_of_runner(self.shell) is not None:
            # A guard that the cell's own first line starts has that line's flags in its record.
            return not transform.split(self.cell_source.splitlines(keepends=True))
        return self.config.auto or identity.is_a_rerun(self.shell)

    def _is_outermost(self) -> bool:
        return len(self._running) == 1 and threading.current_thread() is threading.main_thread()

    def _stop_recording(self) -> None:
        if self._is_outermost() and "session" in vars(self):
            self.session.record(None)

    @uninterrupted
    def _after_cell(self, result: Any) -> None:
        # A blank cell, and the one that loaded us, end without having begun.
        if not self._running or (result is not None and not (result.info.raw_cell or "").strip()):
            return
        try:
            self._stop_recording()
            # An interrupted `await` cell has no result.
            error = KeyboardInterrupt() if result is None else result.error_in_exec
            cell = self._running[-1]
            if error is None:
                error = cell.swallowed_error()
            if isinstance(error, Exception) and self._owner is None and not isinstance(error, UsageError):
                self.session.note_failure(error)
            if error is None:
                # torch's SIGCHLD handler can raise while IPython handles the first error. It is stored here.
                error = result.error_before_exec
            if cell.is_a_body:
                self._running[-2].error_of_body = error
            if error is None and "session" in vars(self):
                self.session.cells.note_success(self.cell_source)
            self._end_if_owner(error)
        finally:
            self._running.pop()
            if not self._running:
                self._rewriter.forget()

    @uninterrupted
    def _after_execute(self) -> None:
        if not self._running:  # a silent request has no other event
            self._end_if_owner(None)

    def _start(self, line: str) -> None:
        """Start the guard. `transform` turns the `%%guarded_train` line into a call of this."""
        given = flags.parse(line, "%%guarded_train")
        inherited = dict(self._auto_flags) if self.config.auto else {}
        if given["checkpoint"]:  # this flag always starts from the beginning
            inherited.pop("resume", None)
        self._begin(inherited | _without_none(given), always=True)

    def _misplaced(self, line: str) -> None:
        raise UsageError("Write %%guarded_train, with two percent signs, as the very first line of the cell.")

    def _not_first(self, line: str) -> None:
        raise UsageError(
            "%%guarded_train must be the very first line of the cell. Move it above any comment or code."
        )

    def guarded_train(self, line: str, cell: str) -> None:
        """Watch this cell's DataLoaders, and say why if it hangs.

        %%guarded_train [--timeout SECONDS] [--recover] [--workers N] [--observe]

        --timeout S   Also end the cell after S seconds of waiting for one batch, or of being blocked.
        --recover     Replace a failed or stuck worker, and go on with the epoch.
        --workers N   Iterate every DataLoader with N workers, in this cell only.
        --observe     Report only: never stop or repair.
        --notify      Send alerts however short the cell is. With --no-notify, send none.
        --checkpoint  Save checkpoints. See also --checkpoint-every S and --checkpoint-dir PATH.
        --resume      Continue from the last checkpoint, if there is one, and save more.
        --resume-from RUN  Continue from that run, whatever has changed since.
        --max-time T  Stop between two steps after this long: 90 (seconds), 45m or 11h30m.
        --stop-on-nan Stop if the loss stays NaN or infinite.
        """
        # Reached only through run_cell_magic, as in a notebook that was exported as a script.
        flags.parse(line, "%%guarded_train")
        self.shell.run_cell(f"%%guarded_train {line}\n{cell}").raise_error()

    def nbguard(self, line: str) -> None:
        """Guard every cell, try every sample, show the last report, check the set-up, or free GPU memory.

        %nbguard auto [--timeout SECONDS] [--recover] [--workers N] [--observe] [--checkpoint] [--resume]
        %nbguard off
        %nbguard scan NAME [--workers N] [--timeout SECONDS]
        %nbguard save [PATH]
        %nbguard runs [delete RUN] [--checkpoint-dir PATH]
        %nbguard notify [add | test | remove [NUMBER]]
        %nbguard report
        %nbguard doctor
        %nbguard free
        %nbguard help CODE
        """
        words = line.partition("#")[0].split(maxsplit=1)
        command = words[0] if words else ""
        rest = words[1] if len(words) > 1 else ""
        if command == "auto":
            given = flags.parse(line.strip().removeprefix("auto"), "%nbguard auto")
            self._auto_flags = _without_none(given)
            self.config.auto = True
        elif command == "off" and not rest:
            self._auto_flags = {}
            self.config.auto = False
        elif command == "report" and not rest:
            from nbguard.notebook.reports import show_last

            show_last(self.session)
        elif command == "save":
            from nbguard.notebook.saving import save

            print(save(self.shell, " ".join(flags.words_of(line)[1:])))
        elif command == "runs":
            from nbguard.notebook.runs import runs

            print(runs(self.shell, line.strip().removeprefix("runs")))
        elif command == "notify":
            from nbguard.notebook.notify import notify

            print(notify(rest))
        elif command == "scan":
            from nbguard.notebook.scanning import scan

            scan(self.shell, rest)
        elif command == "free" and not rest:
            from nbguard.notebook.freeing import free_gpu_memory

            print(free_gpu_memory(self.shell))
        elif command == "help" and rest:
            from nbguard.diagnoses.core.diagnosis import manual_entry

            try:
                print(manual_entry(rest.strip()))
            except LookupError as error:
                raise UsageError(str(error)) from None
        elif command == "doctor" and not rest:
            from nbguard.outside import doctor
            from nbguard.views import checks

            print(checks.render(doctor.examine()))
        elif command:
            raise UsageError(f"{line.strip()[:60]!r} is not a command.\n{_USAGE}")
        else:
            raise UsageError(_USAGE)

    def tell_of_last_kernel(self) -> None:
        """Show, once, why this notebook's last kernel died.

        If nbguard is loaded at start-up or by the front end, this waits for the user's first cell.
        """
        if not self._told and in_kernel(self.shell) and compat.is_the_users(self.shell):
            self._told = True
            if may_hold_news(identity.owner_of(self.shell)):
                from nbguard.notebook.reports import tell_of_last_kernel

                tell_of_last_kernel(self.session)


def _without_none(given: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if value is not None}


def _running_plan() -> Any:
    return process.guard.scene.plan if process.guard else None


def current() -> Extension | None:
    return _extension


@uninterrupted
def load(shell: Any) -> None:
    global _extension, _unloaded
    with interrupts.delayed():
        unload(shell)
        _extension = Extension(shell)
        unloaded = _unloaded
        _unloaded = None
        if unloaded and unloaded.execution_count == shell.execution_count:
            _extension.take_over_from(unloaded.extension)
        _extension.register()
        _extension.tell_of_last_kernel()


@uninterrupted
def unload(shell: Any) -> None:
    global _extension, _unloaded
    with interrupts.delayed():
        extension = _extension
        _extension = None
        if extension:
            _unloaded = _Unloaded(shell.execution_count, extension)
            extension.unregister()
