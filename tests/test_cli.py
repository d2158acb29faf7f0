import json
import subprocess
import sys

import pytest

from nbguard.probes import pyspy
from tests.kernel import environment, run_command


@pytest.fixture
def nbguard(tmp_path):
    return lambda *words: run_command(*words, env=environment(tmp_path))


def test_status_with_no_kernels(nbguard):
    assert json.loads(nbguard("status", "--json").stdout) == {"schema": 1, "kernels": []}


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (("inspect", 2**31 - 2), "There is no process"),
        (("inspect", "-5"), "There is no process"),
        (("report", 12345), "There is no report for 12345"),
        (("report", "no-such-folder"), "neither a pid nor the folder"),
    ],
)
def test_refusals_name_their_cause(nbguard, words, reason):
    done = nbguard(*words)

    assert (done.returncode, done.stdout) == (1, "")
    assert reason in done.stderr


def test_a_refusal_by_the_system_is_explained():
    assert "system refuses" in pyspy._refusal(
        7, "Permission Denied: Try running again with elevated permissions"
    )


def test_doctor_sees_a_disabled_extension_and_mends_it(nbguard, tmp_path):
    pytest.importorskip("jupyterlab")

    def problems():
        checks = json.loads(nbguard("doctor", "--json").stdout)["checks"]
        return {c["name"]: c["mend"] for c in checks if c["status"] == "problem" and "extension" in c["name"]}

    assert problems() == {}
    config = tmp_path / "jupyter_config_dir"
    (config / "labconfig").mkdir()
    (config / "labconfig/page_config.json").write_text('{"disabledExtensions": {"nbguard": true}}')

    assert problems() == {"Lab extension": "jupyter labextension enable nbguard"}


def test_no_command_imports_torch(tmp_path):
    code = "import sys; from nbguard.cli import main; main(['doctor']); sys.exit('torch' in sys.modules)"

    assert (
        subprocess.run(
            [sys.executable, "-c", code], env=environment(tmp_path), capture_output=True
        ).returncode
        == 0
    )
