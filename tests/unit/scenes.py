"""Evidence for the rules' tests, with time as plain numbers."""

from nbguard.diagnoses.core.engine import diagnose
from nbguard.model.code import Frame, Thread
from nbguard.model.evidence import Evidence, Loader, Process, Wait, Worker

AT_QUEUE = (Frame("dataloader.py", 1, "_try_get_data"),)
WAITS = {
    "lock": {"wchan": "futex_wait", "timed": False, "private": True},
    "timed lock": {"wchan": "futex_wait", "timed": True},
    "pipe": {"wchan": "pipe_read"},
    "sleep": {"wchan": "hrtimer_nanosleep"},
    "socket": {"wchan": "wait_woken"},
    "disk": {"state": "D"},
    "compute": {"state": "R"},
}


def thread(wait, role="subject", source="work()"):
    return Thread("t", (Frame("data.py", 7, "load", source, "user"),), role, **WAITS[wait])


def process(wait, still_for, *others, **fields):
    threads = (thread(wait), *(thread(other, "other") for other in others))
    return Process(10, still_for=0 if wait == "compute" else still_for, threads=threads, **fields)


def waiting_for_worker(wait, seconds, usual=0.0, others=(), **fields):
    worker = Worker(0, process(wait, seconds, *others), "loading", 3, (21,))
    loader = Loader(
        1, "Rows", num_workers=1, wait=Wait(seconds, usual, AT_QUEUE, workers=(0,)), workers=(worker,)
    )
    return Evidence(loaders=(loader,), **fields)


def verdicts(evidence):
    return [(finding.code, finding.severity) for finding in diagnose(evidence)]
