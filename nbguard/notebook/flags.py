"""The flags of `%%guarded_train` and `%nbguard auto`."""

from __future__ import annotations

import argparse
from typing import Any, NoReturn

from IPython.core.error import UsageError

from nbguard.run.options import Options

SYNOPSIS = "[--timeout SECONDS] [--recover] [--workers N] [--observe]"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[:200]}\nUsage: {self.prog} {SYNOPSIS}")


def parse(line: str, magic: str) -> dict[str, Any]:
    """The flags that were given; the others are None."""
    parser = _Parser(prog=magic, add_help=False, allow_abbrev=False)
    parser.add_argument("--timeout", type=float)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--observe", action=argparse.BooleanOptionalAction)
    parser.add_argument("--recover", action=argparse.BooleanOptionalAction)
    # Web pages and word processors turn two hyphens into a dash.
    words = line.partition("#")[0].replace("\N{EN DASH}", "--").replace("\N{EM DASH}", "--").split()
    given = vars(parser.parse_args(words))
    if given["observe"] and given["recover"]:
        parser.error("--observe never repairs, so it cannot go with --recover")
    try:
        Options(given["timeout"], given["workers"])
    except ValueError as error:
        parser.error(f"--{error}")
    return given
