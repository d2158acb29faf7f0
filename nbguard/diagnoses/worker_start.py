"""Spawned workers that cannot start: cell-definition, missing-main-guard and unpicklable-dataset.

A spawned worker is a new Python process. The kernel pickles the dataset for it, and it must import each class
and function that the dataset uses. A `Part` is a thing for which one of those steps fails.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from nbguard.diagnoses.core import cell_fixes, redefined, wording, worker_groups
from nbguard.diagnoses.core.diagnosis import Diagnosis
from nbguard.diagnoses.core.failures import Failure
from nbguard.model.code import Error
from nbguard.model.evidence import Evidence, Loader, Part
from nbguard.model.report import Finding, Fix
from nbguard.patterns.errors import UNPICKLABLE, redefined_name

_BOOTSTRAPPING = re.compile(
    r"start a new process before the\s+current process has finished its bootstrapping"
)
_NOT_IN_MAIN = re.compile(
    r"Can't get attribute '([\w.]+)' on <module '__(?:mp_)?main__'"
    r"|module '__(?:mp_)?main__' has no attribute '(\w+)'"
)
_LAMBDA_IN_MAIN = re.compile(r"attribute lookup <lambda> on __main__|not found as __main__\.<lambda>")
_PICKLER = ("/multiprocessing/reduction.py",)
_GUARD_CANNOT_HELP = 'The line if __name__ == "__main__": cannot help in a cell, only in a script.'
_MODULE = "my_dataset"  # the name that a fix gives to the new file
_SEND = "Or let nbguard send it to the workers"


def explain(failure: Failure, evidence: Evidence) -> Finding | None:
    error = failure.error
    loader = failure.loader
    cell = evidence.cell
    if error is None:
        if loader and evidence.limits.glimpse and failure.dead:
            return _unread(failure, loader, cell)
        return None
    if _BOOTSTRAPPING.search(error.message):
        return _missing_main_guard(failure, error, cell)
    dotted = redefined_name(error.full_text)
    if dotted and not (failure.printed or failure.lost):
        raised_at_start = loader is not None and loader.failed_to_start and error is loader.error
        for_workers = raised_at_start or any(frame.function == "_get_iterator" for frame in error.frames)
        code = "unpicklable-dataset" if for_workers else "cell-definition"
        return redefined.finding(code, failure, error, dotted, evidence.blame.outdated)

    missing = _missing_name(error)
    if missing and (failure.member or (failure.logged and _names_a_pool((error, *evidence.logged)))):
        return _not_in_a_pool(failure, error, missing, cell)
    launcher_failed = evidence.error is not None and evidence.error.kind == "ProcessExitedException"
    if missing and failure.printed and launcher_failed and cell:
        return _cell_function(failure, missing)
    if loader is None or loader.start_method == "fork" or error.kind in ("BrokenPipeError", "EOFError"):
        return None
    return _explain_for_a_loader(failure, error, loader, cell)


def _missing_name(error: Error) -> str:
    """Return the name that a new process could not find in `__main__`, or "" for any other error."""
    match = _NOT_IN_MAIN.search(error.message)
    if match is None:
        return ""
    return match[1] or match[2]


def _explain_for_a_loader(failure: Failure, error: Error, loader: Loader, cell: str) -> Finding | None:
    """Explain an error from pickling the dataset in the kernel, or from unpickling it in a new worker."""
    unpickling = failure.dead is not None and failure.dead.phase == "starting"
    if unpickling and (name := _missing_name(error)):
        unlisted = Part("", name, "class", in_cell=True)
        part = next((each for each in loader.parts if each.name == name), unlisted)
        if loader.parts:
            in_cell = any(each.in_cell for each in loader.parts)
        else:
            in_cell = bool(cell) or "built-in" in error.message
        if in_cell:
            return _cell_definition(failure, loader, part, cell)
        return _unpicklable(failure, loader, part, cell)

    raised_at_start = loader.failed_to_start and error is loader.error
    pickling = (raised_at_start or (failure.logged and not failure.lost)) and not error.kind.endswith(
        "OSError"
    )
    if pickling and failure.logged and _LAMBDA_IN_MAIN.search(error.message):
        return _cell_definition(failure, loader, Part("", "<lambda>", "lambda", in_cell=True), cell)
    if pickling and any(frame.within(*_PICKLER) and frame.function == "dump" for frame in error.frames):
        blamed = loader.parts[0] if loader.parts and loader.parts[0].blamed else None
        if blamed and blamed.in_cell:
            return _cell_definition(failure, loader, blamed, cell)
        return _unpicklable(failure, loader, blamed, cell)

    if unpickling and any("pickle.load" in frame.source for frame in error.frames):
        torch_failed_to_load = error.kind in ("OSError", "ImportError") and "DLL" in error.message.upper()
        if not torch_failed_to_load:
            return _unpicklable(failure, loader, None, cell)
    return None


def _names_a_pool(errors: tuple[Error, ...]) -> bool:
    """Return whether any of their tracebacks passes through a pool or an executor."""
    return any(frame.within("/pool.py", "/futures/process.py") for error in errors for frame in error.frames)


def _not_in_a_pool(failure: Failure, error: Error, name: str, cell: str) -> Finding:
    """Explain why a pool's worker, or a Process, could not find the definition of `name`."""
    group = failure.group
    lines = [wording.headline(error)]
    if group:
        lines += worker_groups.waiting_lines(group)
        forked = group.start_method == "fork"
    else:
        forked = "ipykernel_launcher" in error.message  # only a copy of the kernel has that as its __main__
    if forked:
        return failure.finding(
            "cell-definition",
            f"The pool's workers do not know {name}, because the pool was made before it was defined",
            "A forked worker is a copy of the kernel as it was when the pool was made.",
            lines,
            [Fix(f"Make the pool again, after the definition of {name}")],
        )
    in_a_cell = bool(cell) or "built-in" in error.message or "has no attribute" in error.message
    send = cell_fixes.without_observe(cell, _SEND)
    who = "The process" if group and group.kind == "process" else "The workers"
    where = "in a notebook cell" if in_a_cell else "in code that a worker does not run"
    why = "A spawned process is a new Python, and knows only what it can import from a file. "
    fixes = [Fix(f"Move {name} to the top level of a .py file, and import it")]
    if in_a_cell:
        why += _GUARD_CANNOT_HELP
        fixes.append(send)
    title = f"{who} cannot load {name}, because it is defined {where}"
    return failure.finding("cell-definition", title, why, lines, fixes)


def _cell_function(failure: Failure, name: str) -> Finding:
    """Explain why spawned ranks could not find `name`, which a cell defines."""
    fixes = [Fix(f"Move {name} to a .py file, and import it")]
    fixes.append(
        Fix('Or, on Linux and before CUDA is used, fork the ranks: start_processes with start_method="fork"')
    )
    why = f"A spawned rank knows only what it can import. {_GUARD_CANNOT_HELP}"
    title = f"The ranks cannot load {name}, because it is defined in a notebook cell"
    return failure.finding("cell-definition", title, why, [], fixes)


def _unread(failure: Failure, loader: Loader, cell: str) -> Finding:
    """Explain a worker's death as it is seen from outside the kernel, where its error cannot be read."""
    return failure.finding(
        "cell-definition",
        "A worker died before it had read the dataset, so starting it never returns",
        "The usual cause is a class that is defined in a cell, which a spawned worker cannot import. The "
        "worker's own error is in the terminal.",
        wording.whereabouts(loader.wait.frames if loader.wait else ()),
        [
            Fix("Move the dataset's class to a .py file, and import it"),
            wording.workers_zero(cell, loader),
        ],
    )


def _missing_main_guard(failure: Failure, error: Error, cell: str) -> Finding:
    imported = [frame for frame in error.frames if frame.function == "<module>" and frame.origin != "runtime"]
    lines = ["RuntimeError: a new process was started before the current one had finished bootstrapping"]
    script = "The script"
    start = ""
    if imported:
        frame = imported[0]
        script = frame.label or frame.file
        start = f", from line {frame.line} on,"
        lines.append(f"The worker ran {frame.quoted}")
    fixes = [Fix(f'In {script}, indent the training code{start} under this line: if __name__ == "__main__":')]
    if failure.loader:
        fixes.append(wording.workers_zero(cell, failure.loader))
    return failure.finding(
        "missing-main-guard",
        f"{script} starts workers when it is imported, and each worker imports it again",
        "A spawned worker begins by running your script from the top. Without the guard it reaches the "
        "training code too, tries to start workers of its own, and dies.",
        lines,
        fixes,
        at=tuple(imported[:1]),
    )


def _move_to_a_file(parts: list[Part]) -> list[Fix]:
    """Return two fixes: move the definitions to a file, and import them.

    They have code if all the source is known.
    """
    names = ", ".join(dict.fromkeys("the lambda" if part.kind == "lambda" else part.name for part in parts))
    then = "Then import from that file, and make the dataset and the loader, or the pool, again"
    if not all(part.source for part in parts):
        named = ". Give a lambda a name, with def" if any(part.kind == "lambda" for part in parts) else ""
        return [Fix(f"Move {names} to the top level of a .py file{named}"), Fix(then, follows=True)]
    imports = dict.fromkeys(line for part in parts for line in part.needs)
    # A base class comes before those that derive from it.
    ordered = sorted(parts, key=lambda part: sum(other.name in part.source for other in parts))
    module = "\n\n".join(
        [f"%%writefile {_MODULE}.py\n" + "\n".join(imports), *(part.source for part in ordered)]
    )
    return [
        Fix(f"Move {names} to a file, with a cell like this", module, module),
        Fix(then, f"from {_MODULE} import {names}", follows=True),
    ]


def watch(evidence: Evidence) -> Iterator[Finding]:
    sent = [*(part for loader in evidence.loaders for part in loader.shipped), *evidence.shipped]
    if parts := list(dict.fromkeys(sent)):
        names = ", ".join("a lambda" if part.kind == "lambda" else part.name for part in parts)
        move, load = _move_to_a_file(parts)
        summary = "To run without nbguard, define such things in a .py file and import them"
        yield Finding(
            "cell-definition",
            "note",
            f"Sent {names} to the workers",
            (),
            (replace(move, summary=summary), load),
        )


def _cell_definition(failure: Failure, loader: Loader, part: Part, cell: str) -> Finding:
    parts = list(dict.fromkeys([part, *(other for other in loader.parts if other.in_cell)]))
    what = f"{part.kind} {part.name}"
    if part.kind == "lambda":
        what = f"the lambda at {part.path}" if part.path else "a lambda"
    fixes = _move_to_a_file(parts)
    if not loader.shipped:
        fixes.append(cell_fixes.without_observe(cell, _SEND))
    lines = [wording.headline(failure.error)] if failure.error else []
    lines += [f"{other.path} needs {other.name}, from a cell" for other in parts if other.path]
    if failure.hopeless:
        lines.append("The worker died before reading the dataset, so starting it never returns")
    return failure.finding(
        "cell-definition",
        f"Workers cannot load {what}, because it is defined in a notebook cell",
        f"These workers start as fresh Python processes ({loader.start_method}), which know only what they "
        f"can import from a file. {_GUARD_CANNOT_HELP}",
        lines,
        [*fixes, wording.workers_zero(cell, loader)],
    )


def _unpicklable(failure: Failure, loader: Loader, part: Part | None, cell: str) -> Finding:
    if part is None:
        title = f"{loader.dataset or 'The dataset'} holds something that cannot be sent to a worker"
        dataset = loader.dataset or "the dataset"
        fix = Fix(f"Keep only tensors, arrays, paths and plain values in {dataset}, or importable objects")
    elif part.kind == "object":
        attribute = re.findall(r"\.(\w+)", ".value" + part.path)[-1]
        title = f"{part.path} is a {part.name}, which cannot be sent to a worker"
        fix = Fix(
            f"Create {attribute} in the worker, on first use: set it to None in __init__, and make it in "
            "__getitem__ if it is still None"
        )
    else:
        holder = part.path or loader.dataset or "The dataset"
        title = f"{holder} needs {part.name}, which a worker cannot import"
        fix = Fix(
            f"Define it at the top level of a .py file, with {'class' if part.kind == 'class' else 'def'}, "
            "and not under the main guard. functools.partial gives a function its arguments in advance"
        )
    return failure.finding(
        "unpicklable-dataset",
        title,
        f"Each worker is a fresh process ({loader.start_method}) that gets its own copy of the dataset. Open "
        "files, locks, connections and unnamed functions cannot be copied.",
        [wording.headline(failure.error)] if failure.error else [],
        [fix, wording.workers_zero(cell, loader)],
    )


MISSING_MAIN_GUARD = Diagnosis(
    "missing-main-guard",
    priority=90,
    section="Loader",
    manual="""A script starts workers when it is imported, and each spawned worker imports it again. Put
    its training code under `if __name__ == "__main__":`.""",
    phrases=("start a new process before the",),
    details=("current process has finished its bootstrapping",),
    infer=explain,
)


CELL_DEFINITION = Diagnosis(
    "cell-definition",
    priority=100,
    section="Loader",
    manual="""A spawned worker needs a class, function or lambda from a cell. In a guarded cell nbguard
    [sends it](repairs.md), and this is a note. To do without nbguard, move it to a `.py` file. `if __name__
    == "__main__":` cannot help in a cell. A pool that was forked before its function was defined gets this
    code too, as does pickle's "it's not the same object", after a class was defined again or reloaded.""",
    phrases=(
        "Can't get attribute '",
        "module '__main__' has no attribute",
        "module '__mp_main__' has no attribute",
    ),
    details=(
        "not the same object as",
        "on <module '__main__'",
        "(built-in)",
        "attribute lookup <lambda> on __main__",
    ),
    infer=explain,
    watch=watch,
)


UNPICKLABLE_DATASET = Diagnosis(
    "unpicklable-dataset",
    priority=110,
    section="Loader",
    manual="""The dataset holds something that cannot be copied to a spawned worker. The finding gives its
    path, such as `dataset.reader.lock`. Create it in the worker, on first use.""",
    phrases=UNPICKLABLE,
    infer=explain,
)
