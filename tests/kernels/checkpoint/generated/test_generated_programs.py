"""Generated trainings are killed and resumed. Each ends as its plain run does, or was warned of."""

import os
import shutil

import pytest

from tests.kernels.checkpoint.generated.programs import generate
from tests.kernels.checkpoint.generated.runner import Runner, Verdict, tally

PROGRAMS = int(os.getenv("NBGUARD_PROGRAMS", "15"))
SHOWN_IN_FULL = 3

pytestmark = pytest.mark.linux


def describe(trials):
    headlines = "\n".join(trial.headline for trial in trials)
    advice = "To run one again: python -m tests.kernels.checkpoint.generated.runner SEED"
    return "\n\n".join([headlines, *map(str, trials[:SHOWN_IN_FULL]), advice])


@pytest.mark.timeout(300 + 20 * PROGRAMS)
def test_a_resumed_program_is_exact_or_was_warned_of(tmp_path, capsys):
    trials = []
    with Runner() as runner:
        for seed in range(PROGRAMS):
            folder = tmp_path / str(seed)
            trials.append(runner.kill_and_resume(generate(seed), folder))
            if not trials[-1].faults:
                shutil.rmtree(folder)
    with capsys.disabled():
        print(f"\n{tally(trials)}")

    failed = [trial for trial in trials if trial.faults]
    if failed:
        pytest.fail(describe(failed), pytrace=False)
    # A run that starts afresh ends as the plain one does, which shows nothing.
    inexact = [trial for trial in trials if trial.verdict is not Verdict.EXACT or not trial.resumed]
    if len(inexact) > 0.05 * PROGRAMS:
        pytest.fail(f"Fewer than 95% resumed exactly.\n{describe(inexact)}", pytrace=False)


def test_a_seed_always_gives_the_same_program_and_no_two_are_alike():
    programs = [generate(seed) for seed in range(100)]

    assert programs == [generate(seed) for seed in range(100)]
    assert len({program.train + program.setup[-1] for program in programs}) == 100
