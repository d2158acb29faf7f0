import errno

import pytest

from nbguard.run.fault_isolation import FaultIsolation


@pytest.fixture
def _no_diagnosis_fails():
    """In place of the usual check, since these faults are meant to be logged."""


def run_with(errors):
    """One step for each error, or a step that works for each None. Gives the notices."""
    faults = FaultIsolation()
    faults.ticking = True

    def step(error):
        if error:
            raise error

    for error in errors:
        faults.run("disk observer", "observe", lambda error=error: step(error))
    return faults.notices


def test_a_part_that_always_raises_oserror_is_reported_once():
    (notice,) = run_with([PermissionError(errno.EACCES, "denied")] * 20)

    assert "disk observer is failing" in notice
    assert "PermissionError" in notice


def test_one_that_fails_now_and_then_is_not():
    assert run_with([FileNotFoundError(), FileNotFoundError(), None] * 20) == ()


def test_a_limit_of_the_host_is_given_longer():
    too_many_files = OSError(errno.EMFILE, "Too many open files")

    assert run_with([too_many_files] * 5) == ()
    assert len(run_with([too_many_files] * 20)) == 1
