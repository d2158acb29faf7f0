"""Well-known kinds of training are killed at a random step, and resumed in a new kernel."""

import contextlib
import os
import random
import textwrap

import pytest

from tests.frameworks.known_loops import LOOPS, PRELUDE
from tests.kernel import Kernel
from tests.kernels.checkpoint.generated import bookkeeping
from tests.kernels.checkpoint.generated.runner import MAGIC

pytestmark = [pytest.mark.frameworks, pytest.mark.linux, pytest.mark.timeout(600)]

DEATH_SEED = os.getenv("NBGUARD_DEATH_SEED", "0")
# Some of a GPU's kernels are not deterministic, and nothing here needs a download.
ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}


@contextlib.contextmanager
def notebook(folder, loop, guarded, env=None):
    """A new kernel that has run the loop's set-up."""
    folder.mkdir(exist_ok=True)
    bookkeeping.install(folder)
    kernel = Kernel(folder, prelude=PRELUDE, load=guarded, env=ENVIRONMENT | (env or {}))
    with contextlib.closing(kernel):
        kernel.ok(loop.setup)
        yield kernel


def result_of(kernel, loop):
    return kernel.ok(f"print(summary({loop.result}))").stdout


def run_plainly(folder, loop):
    """Return the result, and the number of steps."""
    with notebook(folder, loop, guarded=False) as kernel:
        kernel.ok(loop.train)
        return result_of(kernel, loop), bookkeeping.take_steps(folder)


@pytest.mark.parametrize("name", LOOPS)
def test_it_resumes_exactly_or_says_why_not(name, tmp_path, capsys):
    loop = LOOPS[name]
    for library in loop.libraries:
        pytest.importorskip(library)
    expected, total_steps = run_plainly(tmp_path / "plain", loop)
    folder = tmp_path / "guarded"
    source = MAGIC + textwrap.dedent(loop.train)
    death = bookkeeping.plan_death(random.Random(f"{name} {DEATH_SEED}"), total_steps)

    with notebook(folder, loop, guarded=True, env=death) as kernel:
        killed = kernel.run(source)
    killed_at = bookkeeping.take_steps(folder)
    caveats = bookkeeping.first_caveats(folder)
    assert (killed.status, killed_at) == ("died", int(death[bookkeeping.KILL_AT])), killed.error
    assert caveats is not None, "the killed run made no copy"

    with notebook(folder, loop, guarded=True) as kernel:
        resumed = kernel.ok(source)
        result = result_of(kernel, loop)
    resumed_at = resumed.report["checkpoint"]["resumed_at"]
    exact = result == expected
    verdict = "exact" if exact else f"not exact: {' '.join(caveats) or 'no caveat'}"
    with capsys.disabled():
        print(f"\n{name}: killed at step {killed_at} of {total_steps}, resumed at {resumed_at}, {verdict}")

    assert resumed_at is not None, resumed.text
    assert bookkeeping.take_steps(folder) < total_steps, resumed.text
    assert resumed.report["notices"] == []
    if loop.must_be_exact or not caveats:
        assert result == expected, resumed.text
    if exact:
        assert "resume-differs" not in resumed.alarms, resumed.text
