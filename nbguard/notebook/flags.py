"""The flags of `%%guarded_train` and `%nbguard auto`."""

from __future__ import annotations

import argparse
import itertools
import re
from typing import Any, NoReturn

from IPython.core.error import UsageError

from nbguard.model.cell_change import DASH, WORD
from nbguard.run.durations import seconds_in
from nbguard.run.options import Options

SYNOPSIS = "[--timeout SECONDS] [--recover] [--workers N] [--observe] [--notify | --no-notify]"

_CHECKPOINTS = (
    "[--checkpoint] [--resume] [--resume-from RUN] [--checkpoint-every SECONDS] [--checkpoint-dir PATH]"
)
_LIMITS = "[--max-time DURATION] [--stop-on-nan]"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[:200]}\nUsage: {self.prog} {SYNOPSIS} {_CHECKPOINTS} {_LIMITS}")


def words_of(line: str) -> list[str]:
    """Split a magic's line into words, up to a comment and without their quotes."""
    words = []
    for word in itertools.takewhile(lambda word: word[0] != "#", WORD.findall(line)):
        word = DASH.sub("--", word)
        words.append(re.sub(r"""^(--[\w-]+=)?(["'])(.*)\2$""", r"\1\3", word))
    return words


def parse(line: str, magic: str) -> dict[str, Any]:
    """Return each flag's value by its name. A flag that was not given is None."""
    parser = _Parser(prog=magic, add_help=False, allow_abbrev=False)
    parser.add_argument("--timeout", type=float)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--observe", action=argparse.BooleanOptionalAction)
    parser.add_argument("--recover", action=argparse.BooleanOptionalAction)
    parser.add_argument("--notify", action=argparse.BooleanOptionalAction)
    parser.add_argument("--checkpoint", action="store_true", default=None)
    parser.add_argument("--resume", action="store_true", default=None)
    parser.add_argument("--resume-from")
    parser.add_argument("--checkpoint-every", type=float)
    parser.add_argument("--checkpoint-dir")
    parser.add_argument("--max-time")
    parser.add_argument("--stop-on-nan", action=argparse.BooleanOptionalAction)
    if re.search(r"notify[\s=]+[^\s#-]*[:.]\S*/", line):
        parser.error(
            "An address is a secret, so delete it from this notebook. Set it with %nbguard notify add"
        )
    given = vars(parser.parse_args(words_of(line)))
    if given["max_time"] is not None:
        try:
            given["max_time"] = seconds_in(given["max_time"])
        except ValueError as error:
            parser.error(f"--max-time {error}")
    if given["resume_from"] and not magic.startswith("%%"):
        parser.error("--resume-from names one cell's run, so it belongs on that cell's %%guarded_train line")
    if given["observe"] and given["recover"]:
        parser.error("--observe never repairs, so it cannot go with --recover")
    try:
        Options(given["timeout"], given["workers"], checkpoint_every=given["checkpoint_every"])
    except ValueError as error:
        parser.error(f"--{error}")
    return given
