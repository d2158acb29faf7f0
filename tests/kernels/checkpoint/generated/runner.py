"""Runs a generated program three times: plain, guarded and killed, and guarded again.

python -m tests.kernels.checkpoint.generated.runner 7 12          print these programs, and run them
python -m tests.kernels.checkpoint.generated.runner 0-499         a line for each with a fault or a caveat
python -m tests.kernels.checkpoint.generated.runner 7 --keep DIR  leave its files and checkpoints in DIR/7
python -m tests.kernels.checkpoint.generated.runner 0-99 --plain  only check that the plain programs repeat themselves
"""

import argparse
import collections
import difflib
import random
import signal
import sys
import tempfile
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from tests.kernels.checkpoint.generated import bookkeeping
from tests.kernels.checkpoint.generated.fork_server import ForkServer
from tests.kernels.checkpoint.generated.programs import Program, generate

MAGIC = "%%guarded_train --resume --checkpoint-every 0.0001"


class Verdict(Enum):
    EXACT = "exact"
    WARNED = "warned"
    SILENT = "silently different"
    BROKEN = "broken"  # one of the runs did not end as planned


@dataclass
class Trial:
    program: Program
    verdict: Verdict = Verdict.BROKEN
    total_steps: int = 0
    killed_at: int = 0
    steps_again: int = 0  # that the last run took
    resumed: bool = False
    caveats: list[str] = field(default_factory=list)  # at the killed run's first copy
    faults: list[str] = field(default_factory=list)  # each fails the test
    details: list[str] = field(default_factory=list)

    @property
    def headline(self):
        steps = f"killed at step {self.killed_at} of {self.total_steps}, then ran {self.steps_again}"
        return f"{self.program.seed}: {self.verdict.value}; {steps}. {' '.join(self.faults or self.caveats)}"

    def __str__(self):
        return "\n\n".join([str(self.program), *self.details, self.headline])

    def fail(self, fault, run):
        self.faults.append(fault)
        self.details.append(f"# The end of the output\n{run.log[-4000:]}")
        return self


class Runner:
    def __init__(self):
        # Two, so that the resumed run has other addresses and string hashes, as a new kernel does.
        self._first = ForkServer(hash_seed=1)
        self._second = ForkServer(hash_seed=2)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._first.close()
        self._second.close()

    def repeat_plainly(self, program, folder):
        """Check the program itself, without nbguard."""
        trial = Trial(program)
        prepare(folder, program)
        first = self._first.run(folder, plain_cells(program))
        trial.total_steps = bookkeeping.take_steps(folder)
        second = self._second.run(folder, plain_cells(program))
        trial.steps_again = bookkeeping.take_steps(folder)
        if first.error or first.printed != second.printed:
            return trial.fail(f"The plain program does not repeat itself. {first.error}", first)
        trial.verdict = Verdict.EXACT
        return trial

    def kill_and_resume(self, program, folder):
        trial = Trial(program)
        plain_folder = prepare(folder / "plain", program)
        plain = self._first.run(plain_folder, plain_cells(program))
        trial.total_steps = bookkeeping.take_steps(plain_folder)
        if plain.error:
            return trial.fail(f"The plain run failed: {plain.error}", plain)

        folder = prepare(folder / "guarded", program)
        death = bookkeeping.plan_death(random.Random(f"death {program.seed}"), trial.total_steps)
        killed = self._first.run(folder, guarded_cells(program), death)
        trial.killed_at = bookkeeping.take_steps(folder)
        if killed.exit_code != -signal.SIGKILL or trial.killed_at != int(death[bookkeeping.KILL_AT]):
            return trial.fail(f"The first guarded run did not die as planned: {killed.error}", killed)
        caveats = bookkeeping.first_caveats(folder)
        if caveats is None:
            return trial.fail("The killed run made no copy.", killed)
        trial.caveats = caveats

        again = self._second.run(folder, guarded_cells(program))
        trial.steps_again = bookkeeping.take_steps(folder)
        if again.error:
            return trial.fail(f"The resumed run failed: {again.error}", again)
        if not (again.report and again.report["checkpoint"]):
            return trial.fail("The resumed run reported no checkpoint.", again)
        judge(trial, plain, again)
        return trial


def prepare(folder, program):
    folder.mkdir(parents=True, exist_ok=True)
    bookkeeping.install(folder)
    if program.module:
        (folder / "helpers.py").write_text(program.module, "utf-8")
    return folder


def plain_cells(program):
    return [*program.setup, program.train, program.result]


def guarded_cells(program):
    return ["%load_ext nbguard", *program.setup, f"{MAGIC}\n{program.train}", program.result]


def judge(trial, plain, again):
    checkpoint = again.report["checkpoint"]
    codes = [finding["code"] for finding in again.report["findings"]]
    trial.details.append(f"# The resumed run's checkpoint\n{checkpoint}")
    trial.resumed = checkpoint["resumed_at"] is not None and trial.steps_again < trial.total_steps

    if again.printed == plain.printed:
        trial.verdict = Verdict.EXACT
    else:
        trial.verdict = Verdict.WARNED if trial.caveats else Verdict.SILENT
        lines = difflib.unified_diff(
            plain.printed.splitlines(), again.printed.splitlines(), "plain", "resumed", lineterm=""
        )
        trial.details.append("\n".join(lines))

    if trial.verdict is Verdict.SILENT:
        trial.faults.append("The result differs, and the first copy had no caveat.")
    if trial.verdict is Verdict.EXACT and "resume-differs" in codes:
        trial.faults.append("The result is exact, but resume-differs fired.")
    if not trial.resumed and not trial.caveats:
        trial.faults.append("It started afresh, and the first copy had no caveat.")
    for notice in again.report["notices"]:
        trial.faults.append(f"Notice: {notice}")


def tally(trials):
    verdicts = collections.Counter(trial.verdict for trial in trials)
    counts = [f"{verdicts[verdict]} {verdict.value}" for verdict in Verdict]
    resumed = sum(trial.resumed for trial in trials)
    needless = sum(trial.verdict is Verdict.EXACT and bool(trial.caveats) for trial in trials)
    return f"{len(trials)} programs: {', '.join(counts)}. {resumed} resumed. {needless} exact with a caveat."


def parse_seeds(word):
    first, _, last = word.partition("-")
    return range(int(first), int(last or first) + 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("seeds", nargs="+", type=parse_seeds, help="a seed, or a range such as 0-99")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="an empty folder for the runs' files")
    parser.add_argument("--plain", action="store_true", help="run each program twice without nbguard")
    options = parser.parse_args()

    trials = []
    with Runner() as runner:
        check = runner.repeat_plainly if options.plain else runner.kill_and_resume
        for seeds in options.seeds:
            for seed in seeds:
                with tempfile.TemporaryDirectory() as temporary:
                    folder = (options.keep or Path(temporary)).resolve() / str(seed)
                    folder.mkdir(parents=True)
                    trial = check(generate(seed), folder)
                trials.append(trial)
                if len(seeds) == 1:
                    print(f"{trial}\n", flush=True)
                elif trial.faults or trial.caveats:
                    print(trial.headline, flush=True)

    failed = [trial.program.seed for trial in trials if trial.faults]
    print(tally(trials))
    if failed:
        print("Failed:", *failed)
        sys.exit(1)


if __name__ == "__main__":
    main()
