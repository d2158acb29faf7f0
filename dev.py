"""Set up a checkout and use it, on any system that has Python 3.10 or later.

    python dev.py demo             open the tour in JupyterLab
    python dev.py test [options]   run the tests; the options go to pytest
    python dev.py test --quick     only those that take no time to speak of
    python dev.py test --all       the slow ones too
    python dev.py test --long      the long forms, which CI has no time for
    python dev.py docs             write docs/findings.md and docs/hooks.md from the code
    python dev.py gallery [--docs] draw every card and the sidebar; --docs renews docs/images
    python dev.py frameworks       run the tests with Lightning, transformers and others
    python dev.py lint             check style, types, the direction of imports, and patches
    python dev.py bench [names]    run the benchmarks (Linux)

Everything is installed into .venv, beside this file.
"""

from __future__ import annotations

import hashlib
import os
import subprocess
import sys
import venv
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PROGRAMS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")


def run(program: str, *arguments: str, folder: Path = ROOT) -> None:
    env = os.environ | {"PATH": f"{PROGRAMS}{os.pathsep}{os.getenv('PATH', '')}"}
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # packages are compiled as they are first used
    if status := subprocess.call([str(PROGRAMS / program), *arguments], cwd=folder, env=env):
        sys.exit(status)


def set_up() -> None:
    stamp = ENVIRONMENT / "nbguard-installed"
    # Even an editable install copies the Lab bundle, whose package.json names its files by their hashes.
    inputs = (ROOT / "pyproject.toml", ROOT / "labextension" / "bundle" / "package.json")
    wanted = hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing into {ENVIRONMENT}. The first time takes a few minutes.", flush=True)
    venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
    run(
        "python",
        "-m",
        "pip",
        "install",
        "-q",
        "--disable-pip-version-check",
        "--no-compile",
        "--editable",
        ".[dev]",
    )
    stamp.write_text(wanted)


def demo(*options: str) -> None:
    folder = ROOT / "notebooks"  # for the tour's copy, and the files that it writes
    folder.mkdir(exist_ok=True)
    run("python", "-m", "nbguard", "demo", "--", *options, folder=folder)


def test(*options: str) -> None:
    tiers = {
        "--quick": [
            "tests/unit",
            "tests/kernels/notebook/test_magic.py",
            "tests/kernels/diagnoses/test_deaths.py",
        ],
        "--all": ["-m", "not frameworks and not long"],
        "--long": ["-m", "long"],
    }
    words = [word for option in options for word in tiers.get(option, [option])]
    # Most of a test's time is spent waiting, so there are more processes than a small machine has cores.
    run("python", "-m", "pytest", "--numprocesses=4", "--dist=loadfile", "--no-loadscope-reorder", *words)


def docs() -> None:
    run("python", "-m", "tools.findings_page")
    run("python", "-m", "tools.hooks_page")


def gallery(*options: str) -> None:
    run("python", "-m", "tools.gallery", *options)


def frameworks(*options: str) -> None:
    run("python", "-m", "pip", "install", "--quiet", "--editable", ".[dev,frameworks]")
    run(
        "python", "-m", "pip", "install", "--quiet", "--no-deps", "fastai"
    )  # its torchvision would replace torch
    test("-m", "frameworks", *options)


def lint(*options: str) -> None:
    run("ruff", "check", *options)
    run("ruff", "format", "--check")
    run("mypy")
    run("lint-imports")
    run("python", "-m", "tools.lint_hooks")
    run("python", "-m", "tools.lint_style")


def bench(*names: str) -> None:
    run("python", "-m", "benchmarks", *names)


def main(command: str = "", *options: str) -> None:
    actions: list[Callable[..., None]] = [demo, test, frameworks, lint, docs, gallery, bench]
    action = next((each for each in actions if each.__name__ == command), None)
    if action is None:
        sys.exit(__doc__)
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit(f"nbguard needs Python 3.10 or later, and this is {sys.version.split()[0]}.")
    set_up()
    action(*options)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(130)
