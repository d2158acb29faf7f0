"""Kill the kernel at seeded random moments, also in mid-write, and resume until the end."""

import os
import random

import pytest

from tests.kernel import PRELUDE
from tests.kernels.checkpoint.trainings import BUILD, SHAPES

KILLS = int(os.getenv("NBGUARD_CHAOS_KILLS", "4"))
pytestmark = [pytest.mark.slow, pytest.mark.linux, pytest.mark.timeout(120 + 20 * KILLS), pytest.mark.sampled]

# The kernel kills itself: after a delay, or when a copy is half written.
DOOM = """
def fault(stock=fault):
    if not steps() and (delay := float(os.environ["DELAY"])):
        threading.Timer(delay, os.kill, (os.getpid(), 9)).start()
    stock(), time.sleep(0.02)
def fsync(descriptor, stock=os.fsync):
    os.environ["WRITES"] = str(int(os.environ["WRITES"]) - 1)
    if os.environ["WRITES"] == "0":
        os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2), os.kill(os.getpid(), 9)
    stock(descriptor)
os.fsync = fsync
"""


@pytest.mark.parametrize("workers", [0, 2])
def test_the_end_is_an_undisturbed_runs(start_kernel, workers):
    dice, kills = random.Random(workers), KILLS // 2
    body = SHAPES["flat"].replace("= 3,", f"= {2 + 2 * kills},")
    cell = f"%%guarded_train --resume --checkpoint-every 0.03{body}"
    for _ in range(kills):
        dooms = [{"DELAY": dice.uniform(0.3, 0.5), "WRITES": 0}, {"DELAY": 0, "WRITES": dice.randint(4, 7)}]
        doom = {name: str(value) for name, value in dice.choice(dooms).items()}
        kernel = start_kernel(prelude=PRELUDE + BUILD + DOOM, env=doom)
        kernel.ok(f"build(0, {workers})")
        assert kernel.run(cell).status == "died"
        kernel.close()

    kernel = start_kernel(prelude=PRELUDE + BUILD + DOOM, env={"DELAY": "0", "WRITES": "0"})
    kernel.ok(f"build(0, {workers})")
    limit = 90 + 5 * kills  # the run has two epochs for each
    resumed = kernel.start(cell).wait(limit=limit)
    outcome = kernel.ok("outcome()").result
    undisturbed = kernel.start(f"build(0, {workers}){body}outcome()").wait(limit=limit)

    assert (resumed.status, resumed.alarms, resumed.report["notices"]) == ("ok", set(), [])
    assert resumed.report["checkpoint"]["notes"][0].startswith("Resumed")
    assert (undisturbed.status, undisturbed.result) == ("ok", outcome)
