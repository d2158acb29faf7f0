import os

import pytest

from nbguard.probes import sharing


@pytest.mark.linux
def test_a_waiter_that_has_just_got_its_lock_is_not_taken_to_wait_for_itself(tmp_path):
    import fcntl

    with open(tmp_path / "lock", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)

        assert sharing.lock_holders(os.fstat(file.fileno())) == {os.getpid()}
        assert sharing.is_exposed(os.getpid(), file.fileno(), False, os.getpid())
