"""`nbguard.guard()` in a plain script."""

import subprocess
import sys

import pytest

import nbguard
from tests.kernel import environment

SCRIPT = """
import threading, nbguard
from torch.utils.data import DataLoader

def collate(rows):
    return threading.Lock() if rows == [5] else rows

if __name__ == "__main__":
    with nbguard.guard():
        list(DataLoader(range(9), num_workers=1, collate_fn=collate))
"""


def test_the_report_goes_to_stderr_and_the_script_fails(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)

    done = subprocess.run(
        [sys.executable, "train.py"],
        cwd=tmp_path,
        env=environment(tmp_path),
        capture_output=True,
        timeout=120,
    )

    assert (done.returncode, done.stdout) == (1, b"")
    assert b"ERROR [batch-lost] Worker 0 could not send batch 5" in done.stderr
    assert b"nbguard.TrainingStopped" in done.stderr


@pytest.mark.parametrize("options", [{"timeout": "5"}, {"timeout": -1}, {"workers": 1.5}, {"workers": True}])
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        nbguard.guard(**options)
