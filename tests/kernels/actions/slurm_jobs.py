"""A program that trains under stand-ins for SLURM. It forks for each case, so that torch is imported once.

It prints JSON: for each case, the exit code, the step of the last checkpoint, and what the case has noted.
"""

import ctypes
import json
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import nbguard
from nbguard.actions import termination
from nbguard.checkpoint.storage.store import Store

SIGNAL_AT = 5
termination._BOUNDARY_S = 3.0
forking = multiprocessing.get_context("fork")


def note(words):
    Path("note").write_text(str(words))


def fit(in_mid_step, workers):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step, batch in enumerate(DataLoader(torch.ones(200, 2), num_workers=workers), 1):
        model(batch).sum().backward()
        if step >= SIGNAL_AT and in_mid_step(step):
            os._exit(0)
        optimizer.step()


def train(in_mid_step, workers=0):
    with nbguard.guard(checkpoint="copies", checkpoint_every=3600):
        fit(in_mid_step, workers)


def terminate_all(step):
    os.killpg(0, signal.SIGTERM)
    time.sleep(0.5)  # in which the workers die


def with_workers():
    train(terminate_all, workers=2)


def own_handler():
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(7))
    train(terminate_all)


def native_call():
    def wait_for_ever(step):
        os.system(f"(sleep 0.3; kill {os.getpid()}) &")
        lock = ctypes.create_string_buffer(64)
        for _ in range(2):
            ctypes.CDLL(None).pthread_mutex_lock(lock)

    train(wait_for_ever)


def forked_child():
    def end_a_child(step):
        child = forking.Process(target=time.sleep, args=[60])
        child.start()
        child.terminate()
        child.join()
        note(child.exitcode)
        return step == SIGNAL_AT + 10

    train(end_a_child)


def end_of_the_job():
    def has_a_copy(step):
        time.sleep(0.1)
        return any(Path("copies").glob("*/*/run.json"))

    os.environ["SLURM_JOB_END_TIME"] = str(int(time.time()) + 123)
    train(has_a_copy)


def no_slurm():
    def look(step):
        note((signal.getsignal(signal.SIGTERM) == signal.SIG_DFL, signal.set_wakeup_fd(-1)))
        return True

    del os.environ["SLURM_JOB_ID"]
    train(look)


def afterwards():
    os.environ["SLURM_JOB_END_TIME"] = "UNLIMITED"
    train(lambda step: False)
    note((signal.getsignal(signal.SIGTERM) == signal.SIG_DFL, signal.set_wakeup_fd(-1)))


def run(case):
    os.setpgid(0, 0)
    os.chdir(case.__name__)
    os.environ["SLURM_JOB_ID"] = "1"
    globals()["__file__"] = "train.py"
    case()


def main():
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)], lr=1).step()  # which imports much
    import nbguard.api
    import nbguard.checkpoint.lineage  # noqa: F401

    results = {}
    for case in (with_workers, own_handler, native_call, forked_child, end_of_the_job, no_slurm, afterwards):
        folder = Path(case.__name__)
        folder.mkdir()
        job = forking.Process(target=run, args=[case])
        job.start()
        job.join(40)
        steps = [each.step for each in Store(folder / "copies").list().runs]
        noted = (folder / "note").read_text() if (folder / "note").exists() else ""
        results[case.__name__] = [job.exitcode, max(steps, default=0), noted]
        job.kill()
    print(json.dumps(results))


if __name__ == "__main__":
    main()
