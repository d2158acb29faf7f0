"""The options of `nbguard run`. The rest is imported when it runs, so that other commands start quickly."""

from __future__ import annotations

import argparse
import sys
import time
from pathlib import Path

from nbguard.run.durations import seconds_in
from nbguard.runner.outcome import BadUsage, ExitCode
from nbguard.views.text import printable

SUMMARY = "run a notebook with no browser, and carry on after a crash or a hang"
_EXIT_CODES = (
    "Exit codes: 0 finished, 1 failed, 2 bad usage, 3 out of time, 130 Ctrl-C, 143 ended by SIGTERM."
)


def _duration(text: str) -> float:
    try:
        return seconds_in(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number, 0 or more, not {text[:40]!r}")
    return int(text)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EXIT_CODES
    parser.add_argument("notebook", type=Path, metavar="NOTEBOOK", help="it is never changed")
    parser.add_argument("--output", metavar="PATH", help="the default is NAME.output.ipynb, beside it")
    parser.add_argument(
        "--retries",
        type=_count,
        default=3,
        metavar="N",
        help="give up after N retries in a row that get no further (default: 3)",
    )
    parser.add_argument(
        "--max-time", type=_duration, metavar="DURATION", help="stop after this long: 90, 45m or 11h30m"
    )
    parser.add_argument(
        "--timeout", type=_duration, metavar="SECONDS", help="end a cell that hangs for this long, and retry"
    )


def run(options: argparse.Namespace) -> int:
    began = time.monotonic()
    try:
        from nbguard.runner.job import Job

        return Job(options, began).run()
    except BadUsage as error:
        print(f"nbguard: {printable(str(error))}", file=sys.stderr)
        return ExitCode.BAD_USAGE
    except KeyboardInterrupt:  # before any kernel was started
        return ExitCode.INTERRUPTED
