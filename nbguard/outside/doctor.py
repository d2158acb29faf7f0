"""`nbguard doctor`: check the set-up before anything has gone wrong."""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import multiprocessing
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jupyter_core.paths import jupyter_config_path, jupyter_path

import nbguard
from nbguard.alerts import commands as alerts
from nbguard.model import codec
from nbguard.model.check import Check
from nbguard.model.gpu import GpuState
from nbguard.model.units import size
from nbguard.outside import front_end, servers
from nbguard.probes import host, pyspy
from nbguard.probes.memory import MemoryProbe
from nbguard.record import flight
from nbguard.record.files import read_json
from nbguard.record.place import default_root
from nbguard.views import status

_FEWEST_DESCRIPTORS = 1024
_LEAST_SHM = 2**30
_GPU_DEADLINE_S = 10
_INSTALL = (
    "python -m pip install --force-reinstall --no-deps PATH_OR_URL_OF_NBGUARD  # in Jupyter's environment"
)


def examine() -> list[Check]:
    front = front_end.find()
    if front.lacks:
        where = Check("front end", "note", f"{front.name}: {front.lacks}")
    else:
        where = Check("front end", "ok", front.name)
    checks = [_versions(), where, _packages(), _start_method(), *_limits(), *_gpus(), _record(), _py_spy()]
    checks.append(alerts.check())
    if front.lacks:
        return checks + [
            Check(name, "note", f"not used in {front.name}") for name in ("server extension", "Lab extension")
        ]
    return [*checks, _server(), _lab()]


def _packages() -> Check:
    found = {
        name: front_end.version_of(name) for name in ("IPython", "ipykernel", "ipywidgets", "jupyter_server")
    }
    return Check("stack", "ok", ", ".join(f"{name} {version or 'absent'}" for name, version in found.items()))


def _versions() -> Check:
    ours = f"nbguard {nbguard.__version__}, Python {platform.python_version()}"
    try:
        return Check("versions", "ok", f"{ours}, torch {importlib.metadata.version('torch')}")
    except importlib.metadata.PackageNotFoundError:
        return Check(
            "versions", "note", f"{ours}, and no torch, which only a kernel needs", "pip install torch"
        )


def _start_method() -> Check:
    # Asking for the default outright would fix it, and a later set_start_method would fail.
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    if method == "fork":
        return Check("start method", "ok", "fork, so workers can use what your cells define")
    detail = f"{method}, so outside a guarded cell workers can use only what they can import"
    return Check("start method", "note", detail, "%%writefile my_dataset.py")


def _problem_if(is_wrong: bool, name: str, detail: str, fix: str) -> Check:
    if is_wrong:
        return Check(name, "problem", detail, fix)
    return Check(name, "ok", detail)


def _limits() -> Iterator[Check]:
    if descriptors := host.descriptors(os.getpid()):
        _, limit = descriptors
        fix = "ulimit -n 4096  # before you start Jupyter"
        yield _problem_if(limit < _FEWEST_DESCRIPTORS, "open files", f"up to {limit:,}", fix)
    if shm := host.shared_memory():
        used, limit = shm
        free = limit - used
        detail = f"{size(free)} free, of {size(limit)}"
        yield _problem_if(free < _LEAST_SHM, "/dev/shm", detail, "docker run --shm-size=8g ...")
    used, limit, scope = MemoryProbe().read()
    detail = f"{size(used)} in use, of {size(limit)} for {scope}"
    yield _problem_if(used > 0.9 * limit, "memory", detail, "nbguard status  # then shut down idle kernels")


def _gpus() -> Iterator[Check]:
    """Check the GPUs from a process of its own, since a broken driver can hang its caller for good."""
    command = [sys.executable, "-m", "nbguard.probes.gpu_reading"]
    reader = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )
    try:
        output, _ = reader.communicate(timeout=_GPU_DEADLINE_S)
        state = codec.decode(GpuState, json.loads(output))
    except (subprocess.TimeoutExpired, ValueError):
        reader.kill()
        yield Check("GPU", "problem", "the NVIDIA driver does not answer", "sudo reboot")
        return
    if state.note:
        yield Check("GPU", "note", state.note, "nvidia-smi  # if you expected a GPU")
    for gpu in state.devices:
        fault = gpu.lost
        if not fault and gpu.ecc_errors:
            fault = f"{gpu.ecc_errors} uncorrected ECC errors"
        parts = [gpu.name, *status.gpu_figures(gpu), *gpu.throttles, fault, gpu.unknown]
        detail = ", ".join(filter(None, parts))
        yield _problem_if(bool(fault), f"GPU {gpu.index}", detail, "sudo reboot")


def _record() -> Check:
    root = default_root()
    try:
        flight.make_root(root)
        with tempfile.TemporaryFile(dir=root, buffering=0) as file:
            file.write(b"x")
    except OSError as error:
        fix = "export JUPYTER_RUNTIME_DIR=A_FOLDER_WITH_ROOM  # before you start Jupyter"
        return Check("flight records", "problem", f"{root} cannot be written: {error.strerror}", fix)
    return Check("flight records", "ok", str(root))


def _py_spy() -> Check:
    if pyspy.program() is None:
        return Check(
            "inspect",
            "note",
            "py-spy is missing, so a kernel that has not loaded nbguard cannot be read",
            "pip install py-spy",
        )
    restricted = sys.platform == "darwin"
    with contextlib.suppress(OSError):
        restricted = Path("/proc/sys/kernel/yama/ptrace_scope").read_text().strip() != "0"
    if sys.platform != "win32" and restricted and os.geteuid():
        return Check(
            "inspect", "note", "only root may read an unguarded kernel here", "sudo nbguard inspect PID"
        )
    return Check("inspect", "ok", "py-spy is installed")


def _setting(files: tuple[str, ...], *keys: str) -> Any:
    """Return a setting from the first of Jupyter's configuration folders that has it, or None."""
    for folder in jupyter_config_path():
        for name in files:
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                value: Any = read_json(Path(folder, name))
                for key in keys:
                    value = value[key]
                return value
    return None


def _server() -> Check:
    name = "server extension"
    running = servers.running()
    parent = os.getenv("JPY_PARENT_PID", "")
    loaded = running.get(int(parent)) if parent.isdecimal() else None
    if loaded or (loaded is None and running and all(running.values())):
        return Check(name, "ok", "active")
    files = ("jupyter_server_config.json", "jupyter_server_config.d/nbguard.json")
    if not _setting(files, "ServerApp", "jpserver_extensions", "nbguard"):
        return Check(
            name, "problem", "not enabled, so there is no sidebar", "jupyter server extension enable nbguard"
        )
    if running:
        detail = "a running server lacks it. Restart Jupyter, or install nbguard in its environment"
        return Check(name, "problem", detail, _INSTALL)
    return Check(name, "ok", "enabled; no server is running")


def _lab() -> Check:
    name = "Lab extension"
    if not any(Path(folder, "nbguard", "package.json").exists() for folder in jupyter_path("labextensions")):
        return Check(name, "problem", "not installed in this environment", _INSTALL)
    if _setting(("labconfig/page_config.json",), "disabledExtensions", "nbguard"):
        return Check(name, "problem", "disabled", "jupyter labextension enable nbguard")
    return Check(name, "ok", "installed and enabled")
