"""Descriptors, shared memory and memory."""

import pytest

from tests.cgroups import Cgroup

pytestmark = pytest.mark.linux
LOADER = "DataLoader(Rows(size=600), num_workers=2)"


@pytest.fixture
def tight(start_kernel):
    kernel = start_kernel()
    kernel.ok("import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (400, 400))")
    return kernel


def test_kept_batches_are_warned_of_and_the_fixed_cell_works(tight):
    cell = tight.run(f"""
        %%guarded_train
        history = {{"labels": []}}
        for y in {LOADER}:
            history["labels"].append(y)
            time.sleep(0.015)
    """)
    shown = [finding for card in cell.reports for finding in card["findings"]]

    assert (shown[0]["code"], shown[0]["severity"]) == ("too-many-open-files", "warning")
    assert "rising by" in shown[0]["evidence"][0]
    assert cell.finding["severity"] == "error"
    assert "history['labels']" in cell.finding["title"]
    assert tight.quiet(cell.finding["fixes"][0]["cell"]).report["loaders"][0]["batch"] == 600


def test_batches_kept_in_a_functions_local_as_arrays(tight):
    cell = tight.run(f"""
        %%guarded_train
        def evaluate():
            truths = []
            for y in {LOADER}:
                truths.append(y.numpy())
        evaluate()
    """)

    assert cell.finding["code"] == "too-many-open-files"
    assert "truths, in evaluate()" in cell.text
    assert "truths.append(y.clone().numpy())" in cell.text


def test_keeping_a_short_epoch_is_healthy(tight):
    cell = tight.quiet("""
        %%guarded_train
        kept = [time.sleep(0.015) or y for y in DataLoader(Rows(size=200), num_workers=2)]
    """)

    assert not cell.findings


def test_shared_memory_that_cannot_grow(kernel):
    cell = kernel.run("""
        %%guarded_train
        class Big:
            def __reduce__(self):
                raise RuntimeError("unable to write to file </torch_1_2_0>: No space left on device (28)")
        list(DataLoader(Rows(Big), num_workers=2, collate_fn=list))
    """)

    assert cell.alarms == {"shared-memory-full"}
    assert "--shm-size" in cell.text


@pytest.mark.parametrize("version", [1, 2])
def test_memory_against_the_cgroup(kernel, tmp_path, version):
    group = Cgroup(tmp_path, version, limit=500 * 2**20)
    kernel.ok(f"%config NbGuard.system_root = {str(tmp_path)!r}")

    cell = kernel.run(f"""
        %%guarded_train
        def killed():
            open({str(group.events)!r}, "w").write("oom_kill 1")
            os.kill(os.getpid(), signal.SIGKILL)
        hoard = []
        for step, _ in enumerate(DataLoader(Rows(killed, at=230, size=999), num_workers=1)):
            hoard.append(b"x" * 2**21)
            open("usage", "w").write(str(step * 2**21))
            os.replace("usage", {str(group.usage)!r})
            time.sleep(0.035)
    """)
    kernel.ok("del hoard\n%config NbGuard.system_root = '/'")
    shown = [
        finding for card in cell.reports for finding in card["findings"] if finding["severity"] != "note"
    ]

    assert (shown[0]["code"], shown[0]["severity"]) == ("out-of-memory", "warning")
    assert "of 500 MiB" in shown[0]["evidence"][0]
    assert (cell.finding["code"], cell.finding["severity"]) == ("out-of-memory", "error")
