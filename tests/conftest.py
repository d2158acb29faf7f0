import collections
import os
import sys
import tempfile

import pytest

pytest.register_assert_rewrite("tests.kernel")

from tests.kernel import Kernel  # noqa: E402

# Else each of a thousand kernels and workers would compile what it imports.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# No test may find the developer's own addresses, and send alerts there.
os.environ.pop("NBGUARD_NOTIFY", None)
_no_configuration = tempfile.TemporaryDirectory(prefix="nbguard-tests-")
os.environ["JUPYTER_CONFIG_DIR"] = _no_configuration.name


# These have few tests and take long, so the run would end with one process at work if they came last.
LONG_FILES = ("test_tour.py", "test_generated_programs.py", "test_checkpoint_chaos.py", "test_chaos.py")


@pytest.hookimpl(tryfirst=True)  # before the markers choose the tests
def pytest_collection_modifyitems(items):
    """Thin the sampled tables. Begin with the long files, and then take those with the most tests first."""
    cases = collections.Counter()
    for item in items:
        if item.get_closest_marker("sampled"):
            table = item.path, item.originalname
            cases[table] += 1
            if cases[table] % 4 in (2, 3):  # so a table with two axes keeps both values of each
                item.add_marker("long")
    counts = collections.Counter(item.path for item in items)
    items.sort(key=lambda item: (item.path.name not in LONG_FILES, -counts[item.path]))


def pytest_runtest_setup(item):
    if item.get_closest_marker("linux") and sys.platform != "linux":
        pytest.skip("needs fork, signals or /proc")


@pytest.fixture
def start_kernel(tmp_path):
    """For a test that needs a kernel of its own."""
    started = []

    def start(*options, **settings):
        started.append(Kernel(tmp_path, *options, **settings))
        return started[-1]

    yield start
    for kernel in started:
        kernel.close()


@pytest.fixture
def impatient(kernel):
    """A block is a warning, and the search for a sample gives up, after 3 s."""
    kernel.ok("""
        from unittest import mock
        _short = ["patterns.waits.BLOCKED_S", "culprit.child.FORK_DEADLINE_S"]
        _short = [mock.patch(f"nbguard.{name}", 3) for name in _short]
        [each.start() for each in _short];
    """)
    yield
    kernel.ok("[each.stop() for each in _short];")


@pytest.fixture(scope="module")
def _shared(tmp_path_factory):
    kernels = []
    yield kernels, tmp_path_factory
    for kernel in kernels:
        kernel.close()


@pytest.fixture
def kernel(_shared, request):
    """One kernel for the tests of a module, replaced after a failure."""
    kernels, folders = _shared
    if not kernels:
        kernels.append(Kernel(folders.mktemp("kernel")))
    failures = request.session.testsfailed
    yield kernels[0]
    if request.session.testsfailed != failures:
        kernels.pop().close()


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    from tests.lab import CHROMIUM_FLAGS, find_chromium

    expect.set_options(timeout=60_000)
    if not find_chromium():
        (pytest.fail if os.getenv("CI") else pytest.skip)("no Chromium on PATH or in NBGUARD_CHROMIUM")
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=find_chromium(), args=CHROMIUM_FLAGS)
        yield launched
        launched.close()
