"""Start a Python process of nbguard's that needs apprise. It gets addresses only on its standard input."""

from __future__ import annotations

import importlib.util
import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

from nbguard.record.place import environment_without_addresses

_ROOT = Path(__file__).parents[2]
_RUN = "import importlib, sys; sys.path += sys.argv[2:]; importlib.import_module(sys.argv[1]).main()"
# Starts the command in its arguments, and leaves it an orphan, out of the reach of whoever ends our children.
_DETACH = (
    "import subprocess as s, sys; flags = getattr(s, 'CREATE_NO_WINDOW', 0); "
    "print(s.Popen(sys.argv[1:], stdin=0, stdout=s.DEVNULL, stderr=s.DEVNULL, creationflags=flags).pid)"
)
_LAUNCH_S = 10.0


def missing_apprise() -> str:
    """Return words that say how to install apprise, or "" if it is there."""
    if importlib.util.find_spec("apprise"):
        return ""
    words = [sys.executable, "-m", "pip", "install", "apprise"]
    command = subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)
    return f"Alerts need apprise, which is the extra nbguard[notify]. Install it with: {command}"


def _python() -> list[str]:
    python = sys.executable
    if sys.platform == "win32":  # a virtual environment's python.exe is only a launcher for this one
        python = getattr(sys, "_base_executable", python)
    return [python, "-I", "-S", "-c"]


def _command(module: str) -> list[str]:
    """Return the command that calls a module's `main`, with our packages and none of the user's own files."""
    script = sys.argv[0] if sys.argv else ""
    own = {os.path.abspath(""), os.path.abspath(os.path.dirname(script))} - {str(_ROOT)}
    folders = [os.path.abspath(folder) for folder in sys.path if isinstance(folder, str)]
    packages = [folder for folder in folders if folder not in own or folder.endswith("-packages")]
    if str(_ROOT) not in packages:
        packages.insert(0, str(_ROOT))
    return [*_python(), _RUN, module, *dict.fromkeys(packages)]


def _output_of(
    command: list[str], timeout: float, source: int | None = None, text: bytes | None = None
) -> bytes:
    environment = environment_without_addresses()
    programs = [environment.get("PATH", os.defpath), sysconfig.get_path("scripts")]  # py-spy is there
    return subprocess.run(
        command,
        stdin=source,
        input=text,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        timeout=timeout,
        check=True,
        cwd=_ROOT,
        env=environment | {"PATH": os.pathsep.join(programs)},
        start_new_session=True,  # Jupyter interrupts and kills the kernel's whole group
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    ).stdout


def call(module: str, text: str, timeout: float) -> str:
    """Run a module with this text as its input, and return its output. Raise SubprocessError if it fails."""
    return _output_of(_command(module), timeout, text=text.encode()).decode()


def detach(module: str, source: int) -> int:
    """Start a module that reads the descriptor `source` and outlives this process. Return its pid."""
    return int(_output_of([*_python(), _DETACH, *_command(module)], _LAUNCH_S, source=source))
