"""A notebook that is killed at random moments ends with the weights of an undisturbed run.

NBGUARD_KILLS=20 runs the long form.
"""

import contextlib
import os
import random
import time

import psutil
import pytest

from tests.kernel import eventually
from tests.kernels.runner.running import COUNT

pytestmark = [pytest.mark.linux, pytest.mark.slow]
KILLS = int(os.getenv("NBGUARD_KILLS", "3"))
STEPS = 30 * (KILLS + 1)

SET_UP = """
    import torch
    from torch import nn
    from torch.utils.data import DataLoader
    torch.set_num_threads(1)

    def make():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))
        data = torch.randn(120, 4)
        loader = DataLoader(data, batch_size=4, shuffle=True, num_workers=1, multiprocessing_context="fork")
        return model, torch.optim.Adam(model.parameters()), loader

    model, opt, loader = make()
"""
TRAIN = f"""
for epoch in range({STEPS // 30}):
    for i, batch in enumerate(loader):
        opt.zero_grad()
        model(batch).square().mean().backward()
        opt.step()
"""
PACED = """
        with open("steps", "a") as file:
            print(os.getpid(), epoch * 30 + i, file=file)
        time.sleep(0.03)
"""
COMPARE = f"""
resumed = model.state_dict()
model, opt, loader = make()
{TRAIN}
print(all(torch.equal(resumed[name], each) for name, each in model.state_dict().items()))
"""


def latest_step(run, pid):
    with contextlib.suppress(OSError):
        steps = [line.split() for line in (run.folder / "steps").read_text().splitlines()]
        return max((int(each[1]) for each in steps if each[0] == str(pid) and each[1:]), default=-1)
    return -1


@pytest.mark.timeout(120 + 40 * KILLS)
def test_a_notebook_that_is_killed_at_random_moments_ends_with_the_undisturbed_weights(start_run):
    chance = random.Random(KILLS)
    train = f"%%guarded_train --resume --checkpoint-every 0.1{TRAIN}{PACED}"
    run = start_run([COUNT, SET_UP, train, COMPARE])
    killed = [0]

    for kill in range(KILLS):
        pid = eventually(lambda: (pid := int(run.await_file("kernel"))) not in killed and pid, limit=120)
        kernel = psutil.Process(pid)
        if kill % 4 == 1:  # in its set-up
            time.sleep(chance.uniform(0, 1))
        else:
            step = 30 * kill + chance.randrange(5, 25)
            eventually(lambda: latest_step(run, pid) >= step, limit=120)  # noqa: B023
            time.sleep(chance.uniform(0, 0.1))
        kernel.kill()
        killed.append(pid)

    assert run.wait() == 0, run.log
    assert run.tries == KILLS + 1
    assert run.text(3) == "True\n"
    assert run.cards(2)[-1]["checkpoint"]["resumed_at"] > 0
    assert "resume-differs" not in run.log
    assert len(list(run.folder.glob("nbguard-checkpoints/train/*/run.json"))) == 1
