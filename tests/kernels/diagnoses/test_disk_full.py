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


def test_a_save_that_destroys_the_checkpoint_before_it(start_kernel):
    kernel = start_kernel()

    cell = kernel.run("""
        %%guarded_train
        import resource
        open("cache.bin", "wb").write(bytes(2**21))
        torch.save(torch.ones(2**18), "best.pt")
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**19, -1))
        torch.save(torch.ones(2**18), "best.pt")
    """)

    assert cell.alarms == {"disk-full"}
    assert f"It was writing {kernel.folder / 'best.pt'}" in cell.finding["evidence"]
    assert "destroyed the earlier checkpoint of that name (1 MiB)" in cell.text
    assert "cache.bin (2 MiB)" in cell.text
    assert "still in memory" in cell.finding["explanation"]


@pytest.mark.parametrize(("name", "alarms"), [("epoch_{epoch}.pt", {"disk-full"}), ("last.pt", set())])
def test_the_next_checkpoint_will_not_fit(kernel, name, alarms):
    cell = kernel.ok(f"""
        %%guarded_train
        import types
        from unittest import mock
        with mock.patch("shutil.disk_usage", return_value=types.SimpleNamespace(free=2**19, total=2**30)):
            for epoch in range(2):
                torch.save(torch.ones(2**18), f"{name}")
            time.sleep(2.5)
    """)

    assert (cell.alarms, cell.findings) == (alarms, [])
