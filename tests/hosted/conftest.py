import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from types import SimpleNamespace

import pytest


@pytest.fixture(scope="package")
def hosted(tmp_path_factory):
    """A fresh environment with the pins, and then nbguard. torch is borrowed from this one afterwards."""
    home = tmp_path_factory.mktemp("hosted")
    venv.create(home, symlinks=True)
    python = str(home / "bin/python")

    def pip(*words):
        command = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--python", python, *words]
        return set(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines())

    pip("install", "--no-compile", "--requirement", str(Path(__file__).with_name("pins.txt")))
    before = pip("list", "--format=freeze")
    pip("install", "--no-compile", str(Path(__file__).parents[2]))
    after = pip("list", "--format=freeze")
    (packages,) = home.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return SimpleNamespace(python=python, before=before, after=after)
