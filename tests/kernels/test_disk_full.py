"""disk-full: live, in a post-mortem, and pasted."""

import io

import pytest

from nbguard.outside.explaining import explain

pytestmark = pytest.mark.linux


@pytest.mark.parametrize(
    "write", ["torch.save(torch.ones(10**6), '/dev/full')", "np.save(open('/dev/full', 'wb', 0), 1)"]
)
def test_a_failed_write_live_and_pasted(kernel, write):
    cell = kernel.run(f"%%guarded_train\n{write}")

    assert cell.alarms == {"disk-full"}
    assert f"line 2: {write}" in cell.text
    assert "GiB free" in kernel.ok(cell.finding["fixes"][0]["code"]).stdout
    assert [finding.code for finding in explain(io.BytesIO(cell.error.encode())).findings] == ["disk-full"]


@pytest.mark.parametrize(
    "write", ["torch.save(1, 'no/such/folder')", "raise OSError(28, 'inotify watch limit reached')"]
)
def test_other_failed_writes_are_silent(kernel, write):
    cell = kernel.run(f"%%guarded_train\n{write}")

    assert (cell.status, cell.findings) == ("error", [])


def test_as_last_words(start_kernel):
    kernel = start_kernel(prelude="import os")
    kernel.run("%%guarded_train\nos.write(2, b'  what():  write: No space left on device'); os.abort()")

    assert kernel.restart(now=True).finding["title"].startswith("The kernel died. The disk is full")
