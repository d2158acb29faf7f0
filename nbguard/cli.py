"""The `nbguard` command."""

from __future__ import annotations

import argparse
import contextlib
import functools
import io
import json
import sys
from pathlib import Path
from typing import Any

import psutil

import nbguard
from nbguard.checkpoint.errors import CheckpointError
from nbguard.checkpoint.storage import store
from nbguard.diagnoses.core.diagnosis import manual_entry
from nbguard.diagnoses.core.whereabouts import CANNOT_TELL
from nbguard.model import codec
from nbguard.model.report import SCHEMA, Report
from nbguard.outside import demo, doctor, explaining, inspection, startup
from nbguard.outside.status_reader import StatusReader
from nbguard.probes import pyspy
from nbguard.record import layout, reading
from nbguard.record.place import default_root
from nbguard.views import checks, markdown, text
from nbguard.views import runs as runs_view

_RECENT_S = 24 * 3600  # how long `status` goes on listing a death

Answer = tuple[dict[str, Any], str]  # as JSON, and as text


class Refusal(Exception):
    """The command cannot be carried out, for the reason given."""


def _other_kernels(known: set[int]) -> list[int]:
    me = psutil.Process().username()
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            launched = "ipykernel_launcher" in process.cmdline() and process.username() == me
            parent = process.parent() if launched else None
            if (
                launched
                and process.pid not in known
                and not (parent and parent.cmdline() == process.cmdline())
            ):
                found.append(process.pid)
    return found


def status(options: argparse.Namespace) -> Answer:
    surveyed = StatusReader().survey(reading.folders(default_root()))
    kernels = [each for each in surveyed if each.state != "died" or each.age < _RECENT_S]
    lines = [checks.kernel(each) for each in kernels] or ["No kernel has run a guarded cell."]
    if not options.json and (others := _other_kernels({each.pid for each in kernels})):
        lines.append(f"Other kernels, for `nbguard inspect PID`: {', '.join(map(str, others))}")
    return {"schema": SCHEMA, "kernels": [each.to_json() for each in kernels]}, "\n".join(lines)


def report(options: argparse.Namespace) -> Answer:
    which = options.which
    folders = reading.folders(default_root())
    if which.isdecimal():
        folders = [folder for folder in folders if folder.name.startswith(f"{which}-")]
    elif which:
        folders = [Path(which)]
        if not (folders[0] / layout.OWNER).is_file():
            raise Refusal(f"{which} is neither a pid nor the folder of a flight record.")
    kernels = StatusReader().survey(folders)
    reports = [each.report for each in kernels if each.report]
    if reports:
        return _reported(next((each for each in reports if each.alarms), reports[0]), options)
    if kernels and kernels[0].problem:
        raise Refusal(kernels[0].problem)
    if which:
        raise Refusal(f"There is no report for {which}. `nbguard status` lists the kernels that have one.")
    return Report(state="finished").to_json(), "There is no report: no kernel has run a guarded cell."


def _reported(result: Report, options: argparse.Namespace) -> Answer:
    return result.to_json(), markdown.render(result).rstrip() if options.markdown else text.render(result)


def inspect(options: argparse.Namespace) -> Answer:
    try:
        result, evidence = inspection.inspect(options.pid)
    except pyspy.Unavailable as error:
        raise Refusal(str(error)) from None
    value, words = _reported(result, options)
    stacks = text.stacks(evidence)
    if not result.findings:
        words += f"\n\n{CANNOT_TELL}"
    return value | {"stacks": stacks}, words if options.markdown else f"{words}\n\n{stacks}"


def explain(options: argparse.Namespace) -> Answer:
    try:
        with (
            contextlib.nullcontext(sys.stdin.buffer)
            if options.file == "-"
            else open(options.file, "rb") as file
        ):
            result = explaining.explain(file)
    except OSError as error:
        raise Refusal(f"{options.file} cannot be read: {error.strerror}.") from None
    except codec.FormatError as error:
        raise Refusal(str(error)) from None
    return (
        _reported(result, options)
        if result.findings
        else (result.to_json(), "There is no known failure in this text.")
    )


def examine(options: argparse.Namespace) -> Answer:
    results = tuple(doctor.examine())
    return {"schema": SCHEMA, "checks": codec.encode(results)}, checks.render(results)


def runs(options: argparse.Namespace) -> Answer:
    root = Path(options.checkpoint_dir).expanduser().absolute()
    if options.action is None:
        found = store.Store(root).summaries()
        return {"schema": SCHEMA, "runs": codec.encode(found)}, runs_view.render(
            {str(root): found}, "nbguard"
        )
    if options.name is None:
        raise Refusal("Say which run to delete. `nbguard runs` lists them.")
    try:
        folder = store.delete([root], options.name)
    except CheckpointError as error:
        raise Refusal(str(error)) from None
    return {"schema": SCHEMA, "deleted": folder}, f"Deleted {folder}"


def switch(on: bool, options: argparse.Namespace) -> Answer:
    try:
        file = startup.switch(on)
    except OSError as error:
        raise Refusal(f"{error.filename} cannot be changed: {error.strerror}.") from None
    words = (
        f"New kernels will guard every cell. See {file}"
        if on
        else "New kernels will not guard cells by themselves."
    )
    return {"schema": SCHEMA, "enabled": on, "file": str(file)}, words


def show_demo(options: argparse.Namespace) -> Answer:
    folder = Path.cwd()
    try:
        is_new = demo.copy_tour(folder)
    except OSError as error:
        raise Refusal(
            f"The tour cannot be copied to {folder}: {error.strerror}. Try another folder."
        ) from None
    if is_new:
        copied = f"Copied the tour to {folder / demo.NAME}."
    else:
        copied = f"{demo.NAME} is here already, and was not changed. Delete it to get a new copy."
    if missing := demo.missing_packages():
        raise Refusal(
            f"{copied}\nThe tour needs {', '.join(missing)}. Run this, and then `nbguard demo` again:\n\n"
            f"    {demo.install_command(missing)}"
        )
    print(copied, "Starting Jupyter.", file=sys.stderr, flush=True)
    if exit_status := demo.open_tour(folder, options.jupyter_options):
        raise Refusal(f"Jupyter ended with exit status {exit_status}. Its own message is above.")
    return {"schema": SCHEMA, "notebook": str(folder / demo.NAME)}, f"The tour stays in {demo.NAME}."


def show_help(options: argparse.Namespace) -> Answer:
    try:
        entry = manual_entry(options.code)
    except LookupError as error:
        raise Refusal(str(error)) from None
    return {"schema": SCHEMA, "code": options.code, "manual": entry}, entry


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nbguard", description="Says why a training kernel hangs or died.")
    parser.add_argument("--version", action="version", version=nbguard.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, run: Any, summary: str, reports: bool = False) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(run=run)
        formats = command.add_mutually_exclusive_group()
        formats.add_argument("--json", action="store_true", help="print JSON")
        if reports:
            formats.add_argument(
                "--markdown", action="store_true", help="for a forum, without paths and tokens"
            )
        return command

    add("status", status, "list the guarded kernels, frozen and dead ones too")
    add("report", report, "show the newest report in full", reports=True).add_argument(
        "which", nargs="?", default="", metavar="PID|FOLDER", help="of this kernel, or of this flight record"
    )
    add("inspect", inspect, "diagnose a hung kernel that never loaded nbguard", reports=True).add_argument(
        "pid", type=int, metavar="PID"
    )
    add(
        "explain", explain, "diagnose a log, a pasted traceback or a saved notebook", reports=True
    ).add_argument("file", metavar="FILE", help="or - for standard input")
    saved = add("runs", runs, "list the runs that have checkpoints, or delete one")
    saved.add_argument("action", nargs="?", choices=["delete"])
    saved.add_argument("name", nargs="?", metavar="RUN")
    saved.add_argument("--checkpoint-dir", default=store.DEFAULT_FOLDER, metavar="PATH")
    add("demo", show_demo, "copy the tour into this folder, and open it in Jupyter").add_argument(
        "jupyter_options", nargs="*", metavar="OPTION", help="for Jupyter, after --"
    )
    add("help", show_help, "show the manual's paragraph about a finding").add_argument(
        "code", metavar="CODE", help="as on the card, such as batch-lost"
    )
    add("doctor", examine, "check the set-up, and say how to fix each problem")
    add("enable", functools.partial(switch, True), "guard every cell of your future kernels")
    add("disable", functools.partial(switch, False), "undo enable")
    return parser


def main(arguments: list[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a Windows code page has no worker dots
        sys.stdout.reconfigure(errors="replace")
    try:
        value, words = options.run(options)
    except Refusal as refusal:
        print(f"nbguard: {text.printable(str(refusal))}", file=sys.stderr)
        if options.json:
            print(json.dumps({"schema": SCHEMA, "error": str(refusal)}))
        return 1
    except KeyboardInterrupt:
        return 130
    print(json.dumps(value, indent=2) if options.json else words)
    return 0
