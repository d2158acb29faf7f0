"""Checkpoints at the end of a SLURM job, in real processes. SLURM's variables and signal are imitated."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kernel import end_tree, environment

pytestmark = [pytest.mark.linux, pytest.mark.slow]


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    env = {name: value for name, value in environment(folder).items() if not name.startswith("SLURM")}
    command = [sys.executable, str(Path(__file__).with_name("slurm_jobs.py"))]
    with subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.PIPE) as process:
        try:
            return json.loads(process.communicate(timeout=170)[0])
        finally:
            end_tree(process.pid)


def test_sigterm_for_the_whole_job_takes_a_copy_and_then_kills(jobs):
    assert jobs["with_workers"] == [-signal.SIGTERM, 5, ""]


def test_the_users_own_handler_runs_after_the_copy(jobs):
    assert jobs["own_handler"] == [7, 5, ""]


def test_a_step_that_never_ends_still_dies_of_the_signal(jobs):
    assert jobs["native_call"] == [-signal.SIGTERM, 0, ""]


def test_a_forked_child_dies_of_its_signal_and_the_training_goes_on(jobs):
    assert jobs["forked_child"] == [0, 0, str(-signal.SIGTERM)]


def test_a_copy_is_taken_before_the_jobs_end(jobs):
    exit_code, step, _ = jobs["end_of_the_job"]

    assert exit_code == 0
    assert 0 < step < 200


def test_no_handler_is_there_outside_slurm_or_after_the_guard(jobs):
    assert jobs["no_slurm"] == [0, 0, "(True, -1)"]
    assert jobs["afterwards"] == [0, 200, "(True, -1)"]
