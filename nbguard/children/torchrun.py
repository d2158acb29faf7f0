"""`nbguard torchrun`: run torchrun so that each rank starts a guard, with no edit to its script."""

from __future__ import annotations

import importlib.util
import os
import subprocess
import sys

from nbguard.hooks import registry
from nbguard.hooks.installer import install_for_good
from nbguard.hooks.process import SITE_FOLDER

_NO_TORCH = "This Python has no torch. Run this command with the Python that you train with."
_NO_CHECKPOINTS = (
    "nbguard keeps no checkpoint of ranks, so {} cannot be used here. Have rank 0 call torch.save."
)


def run(arguments: list[str]) -> int:
    """Become torchrun, with these arguments, so that signals and the exit status are its own."""
    if problem := _problem(arguments):
        print(f"nbguard: {problem}", file=sys.stderr)
        return 1
    install_for_good(registry.TORCHRUN_VARIABLE, "1")
    install_for_good(registry.PYTHON_PATH, SITE_FOLDER)
    command = [sys.executable, "-m", "torch.distributed.run", *arguments]
    if sys.platform != "win32":  # there, exec does not wait for the new program
        os.execv(sys.executable, command)
    return subprocess.call(command)


def _problem(arguments: list[str]) -> str:
    for argument in arguments:
        flag = argument.partition("=")[0]
        if flag in ("--resume", "--resume-from", "--checkpoint"):
            return _NO_CHECKPOINTS.format(flag)
        if not argument.startswith("--") or "=" not in argument:
            break  # what follows may be the script's own
    return "" if importlib.util.find_spec("torch") else _NO_TORCH
