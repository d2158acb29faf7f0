"""What workers and native code write to stderr reaches the cell once, and the terminal too."""

import psutil
import pytest

from tests.kernel import eventually

pytestmark = pytest.mark.linux


@pytest.mark.parametrize("capture", [True, False])
def test_each_writer_is_heard_once(start_kernel, capture):
    kernel = start_kernel(f"--IPKernelApp.capture_fd_output={capture}")
    cell = kernel.quiet("""
        %%guarded_train
        def speak():
            os.write(2, b"native in worker\\n")
            print("python in worker", file=sys.stderr)
            return 0
        os.write(2, b"native in kernel \\xff\\n")
        list(DataLoader(Rows(speak), num_workers=2));
    """)

    for words in ("native in worker", "python in worker", "native in kernel"):
        assert cell.stderr.count(words) == 1
        eventually(lambda words=words: kernel.terminal.count(words) == 1)


def test_repeats_are_folded_and_noise_is_hidden(kernel):
    cell = kernel.quiet("""
        %%guarded_train
        for _ in range(500):
            os.write(2, b"libpng warning: iCCP: known incorrect sRGB profile\\n")
        os.write(2, b"AssertionError: can only test a child process\\n");
    """)

    assert cell.stderr.count("incorrect sRGB profile") == 1
    assert "Repeated 499 more times" in cell.stderr
    assert "child process" not in cell.stderr
    assert cell.report["noise"] == 1


def test_a_dataset_that_prints_a_traceback_and_carries_on_is_healthy(kernel):
    cell = kernel.quiet("""
        %%guarded_train
        import pickle, traceback
        def careful():
            try: pickle.dumps(threading.Lock())
            except TypeError: traceback.print_exc()
            return 0
        list(DataLoader(Rows(careful), num_workers=2));
    """)

    assert "cannot pickle" in cell.stderr


def test_a_flood_with_the_gil_held_does_not_block(kernel):
    cell = kernel.quiet("%%guarded_train\nctypes.PyDLL(None).write(2, b'x' * 5_000_000, 5_000_000)")

    assert cell.result == "5000000"
    assert len(cell.stderr) < 100_000


def test_the_kernel_takes_over_from_a_dead_companion(start_kernel):
    kernel = start_kernel()
    kernel.quiet("%%guarded_train\npass")
    companion = kernel.companion
    companion.kill()

    assert "still heard" in kernel.quiet("%%guarded_train\nos.write(2, b'still heard\\n');").stderr


def test_the_companion_ends_with_the_kernel(start_kernel):
    kernel = start_kernel()
    kernel.quiet("%%guarded_train\npass")
    companion = kernel.companion
    psutil.Process(kernel.pid).kill()

    eventually(lambda: not companion.is_running() or companion.status() == psutil.STATUS_ZOMBIE)
