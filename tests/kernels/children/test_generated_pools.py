"""Generated programs with pools and processes give the same results plainly, with nbguard loaded, and guarded.

NBGUARD_POOL_PROGRAMS=500 gives the long form.
"""

import os

import pytest

from tests.kernel import Kernel
from tests.kernels.children import pool_programs

pytestmark = [pytest.mark.linux, pytest.mark.slow]
SEEDS = range(int(os.getenv("NBGUARD_POOL_PROGRAMS", "24")))


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    """One without nbguard, and one with it."""
    started = []
    try:
        for load in (False, True):
            started.append(Kernel(tmp_path_factory.mktemp("pools"), prelude="pass", load=load))
        yield started
    finally:
        for kernel in started:
            kernel.close()


def results_of(kernel, program, method, magic="pass"):
    kernel.ok(f"{program.definitions}\ncontext = multiprocessing.get_context({method!r})")
    cells = [kernel.ok(f"{magic}\n{source}") for source in program.cells]
    assert not any(cell.alarms for cell in cells), [cell.text for cell in cells]
    # Not printed by the cells, since a forked worker may print ipykernel's unsent text once more.
    return kernel.ok("print(*results, sep='\\n')").stdout.splitlines()


@pytest.mark.parametrize("seed", SEEDS)
def test_the_results_are_those_of_plain_fork(kernels, seed):
    plain, loaded = kernels
    program = pool_programs.make(seed)

    expected = results_of(plain, program, "fork")

    assert len(expected) > 3
    # With no guard, a spawned worker cannot load what a cell defines.
    assert results_of(loaded, program, "fork") == expected
    assert results_of(loaded, program, program.method, "%%guarded_train") == expected
