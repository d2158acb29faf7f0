"""The `nbguard` command. Each subcommand is a function that takes the options and returns an `Answer`."""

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
from nbguard.alerts import commands as alert_commands
from nbguard.checkpoint.errors import CheckpointError
from nbguard.checkpoint.storage import store
from nbguard.children import torchrun
from nbguard.diagnoses.core.diagnosis import manual_entry
from nbguard.diagnoses.core.whereabouts import CANNOT_TELL
from nbguard.model import codec
from nbguard.model.report import SCHEMA, Report
from nbguard.outside import demo, doctor, explaining, inspection, startup
from nbguard.outside.status_reader import StatusReader
from nbguard.probes import pyspy
from nbguard.record import layout, reading
from nbguard.record.place import default_root
from nbguard.runner import command as runner
from nbguard.views import checks, markdown, text
from nbguard.views import runs as runs_view

_RECENT_S = 24 * 3600  # how long `status` goes on listing a death

Answer = tuple[dict[str, Any], str]  # what to print with --json, and what to print without it


class Refusal(Exception):
    """The command cannot be carried out, for the reason given."""


def _other_kernels(known: set[int]) -> list[int]:
    """Return the pids of this user's kernels that are not in `known`."""
    me = psutil.Process().username()
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if "ipykernel_launcher" not in process.cmdline() or process.username() != me:
                continue
            parent = process.parent()
            is_a_fork = parent is not None and parent.cmdline() == process.cmdline()
            if process.pid not in known and not is_a_fork:
                found.append(process.pid)
    return found


def status(options: argparse.Namespace) -> Answer:
    surveyed = StatusReader().survey(reading.folders(default_root()))
    kernels = [each for each in surveyed if each.state != "died" or each.age < _RECENT_S]
    lines = [checks.kernel(each) for each in kernels]
    if not kernels:
        lines.append("No kernel has run a guarded cell.")
    if not options.json:
        others = _other_kernels({each.pid for each in kernels})
        if others:
            lines.append(f"Other kernels, for nbguard inspect PID: {', '.join(map(str, others))}")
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
        with_alarms = [each for each in reports if each.alarms]
        return _reported(with_alarms[0] if with_alarms else reports[0], options)
    if kernels and kernels[0].problem:
        raise Refusal(kernels[0].problem)
    if which:
        raise Refusal(
            f"There is no report for {which}. To list the kernels that have one, run: nbguard status"
        )
    return Report(state="finished").to_json(), "There is no report: no kernel has run a guarded cell."


def _reported(result: Report, options: argparse.Namespace) -> Answer:
    if options.markdown:
        return result.to_json(), markdown.render(result).rstrip()
    return result.to_json(), text.render(result)


def inspect(options: argparse.Namespace) -> Answer:
    if idle := inspection.idle_report(options.pid):
        return idle.to_json() | {"stacks": "", "idle": True}, idle.where
    try:
        result, evidence = inspection.inspect(options.pid)
    except pyspy.Unavailable as error:
        raise Refusal(str(error)) from None
    value, words = _reported(result, options)
    stacks = text.stacks(evidence)
    if not result.findings:
        words += f"\n\n{CANNOT_TELL}"
    if not options.markdown:
        words += f"\n\n{stacks}"
    return value | {"stacks": stacks, "idle": False}, words


def explain(options: argparse.Namespace) -> Answer:
    try:
        if options.file == "-":
            result = explaining.explain(sys.stdin.buffer)
        else:
            with open(options.file, "rb") as file:
                result = explaining.explain(file)
    except OSError as error:
        raise Refusal(f"{options.file} cannot be read: {error.strerror}.") from None
    except codec.FormatError as error:
        raise Refusal(str(error)) from None
    if not result.findings:
        return result.to_json(), "There is no known failure in this text."
    return _reported(result, options)


def examine(options: argparse.Namespace) -> Answer:
    results = tuple(doctor.examine())
    return {"schema": SCHEMA, "checks": codec.encode(results)}, checks.render(results)


def runs(options: argparse.Namespace) -> Answer:
    root = Path(options.checkpoint_dir).expanduser().absolute()
    if options.action is None:
        found = store.Store(root).summaries()
        table = runs_view.render({str(root): found}, "nbguard")
        return {"schema": SCHEMA, "runs": codec.encode(found)}, table
    if options.name is None:
        raise Refusal("Say which run to delete. To list them, run: nbguard runs")
    try:
        folder = store.delete([root], options.name)
    except CheckpointError as error:
        raise Refusal(str(error)) from None
    return {"schema": SCHEMA, "deleted": folder}, f"Deleted {folder}"


def notify(options: argparse.Namespace) -> Answer:
    try:
        words = alert_commands.run(options.words, "nbguard", alert_commands.ask_in_a_terminal)
    except alert_commands.NotifyError as error:
        raise Refusal(str(error)) from None
    return {"schema": SCHEMA, "text": words}, words


def switch(on: bool, options: argparse.Namespace) -> Answer:
    try:
        file = startup.switch(on)
    except OSError as error:
        raise Refusal(f"{error.filename} cannot be changed: {error.strerror}.") from None
    if on:
        words = f"New kernels will guard every cell. See {file}"
    else:
        words = "New kernels will not guard cells by themselves."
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
            f"{copied}\nThe tour needs {', '.join(missing)}. Run this, and then nbguard demo again:\n\n"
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
    command = add("report", report, "show the newest report in full", reports=True)
    command.add_argument(
        "which", nargs="?", default="", metavar="PID|FOLDER", help="of this kernel, or of this flight record"
    )
    command = add("inspect", inspect, "diagnose a hung kernel that never loaded nbguard", reports=True)
    command.add_argument("pid", type=int, metavar="PID")
    command = add("explain", explain, "diagnose a log, a pasted traceback or a saved notebook", reports=True)
    command.add_argument("file", metavar="FILE", help="or - for standard input")
    saved = add("runs", runs, "list the runs that have checkpoints, or delete one")
    saved.add_argument("action", nargs="?", choices=["delete"])
    saved.add_argument("name", nargs="?", metavar="RUN")
    saved.add_argument("--checkpoint-dir", default=store.DEFAULT_FOLDER, metavar="PATH")
    command = add("notify", notify, "list the addresses that alerts go to, or add, test or remove one")
    command.add_argument("words", nargs="*", metavar="add | test | remove [NUMBER]")
    command = add("demo", show_demo, "copy the tour into this folder, and open it in Jupyter")
    command.add_argument("jupyter_options", nargs="*", metavar="OPTION", help="for Jupyter, after --")
    command = add("help", show_help, "show the manual's paragraph about a finding")
    command.add_argument("code", metavar="CODE", help="as on the card, such as batch-lost")
    command = commands.add_parser("run", help=runner.SUMMARY, description=runner.SUMMARY)
    command.set_defaults(run=runner.run)
    runner.add_options(command)
    commands.add_parser("torchrun", help="run torchrun, with a guard in each rank")
    add("doctor", examine, "check the set-up, and say how to fix each problem")
    add("enable", functools.partial(switch, True), "guard every cell of your future kernels")
    add("disable", functools.partial(switch, False), "undo enable")
    return parser


def main(arguments: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments[:1] == ["torchrun"]:  # all that follows is torchrun's to parse
        return torchrun.run(arguments[1:])
    options = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a Windows code page lacks the symbols for workers
        sys.stdout.reconfigure(errors="replace")
    if options.run is runner.run:  # it prints as it goes, and has exit codes of its own
        return int(runner.run(options))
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
