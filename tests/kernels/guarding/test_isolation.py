"""A fault in one observer or diagnosis costs only that one."""

import pytest

from nbguard.diagnoses.core.diagnosis import catalogue
from nbguard.gather.observers import OBSERVERS

pytestmark = [pytest.mark.linux, pytest.mark.sampled]
SETUP = """
import contextlib, dataclasses, logging
from unittest import mock
from nbguard.diagnoses.core.diagnosis import catalogue
from nbguard.gather.observers import OBSERVERS
def fault(*arguments): raise KeyError("planted")
def break_part(name):
    if name in catalogue():
        steps = dict.fromkeys(("explain", "infer", "watch", "review"), lambda *_: fault())
        return mock.patch.dict(catalogue(), {name: dataclasses.replace(catalogue()[name], **steps)})
    (kind,) = (kind for kind in OBSERVERS if kind.__name__ == name)
    return mock.patch.multiple(kind, poll=fault, observe=fault, on_error=fault, follow_up=fault)
logged = []
logging.getLogger("nbguard").filters[:] = [logged.append]
"""
USUAL = ("LoadersObserver", "CellObserver", "worker-stuck")  # --timeout goes through these
PARTS = [
    pytest.param(name, marks=[] if name in USUAL else [pytest.mark.slow])
    for name in (*(kind.__name__ for kind in OBSERVERS), *catalogue())
]


@pytest.mark.parametrize("part", PARTS)
def test_the_rest_goes_on(kernel, part):
    kernel.ok(f"{SETUP}\nbroken = break_part({part!r}); broken.start();")
    error, code = (
        ("OSError(24, '')", "too-many-open-files")
        if part == "out-of-memory"
        else ("MemoryError", "out-of-memory")
    )

    trained = kernel.ok("%%guarded_train\nint(sum(DataLoader(Rows(), num_workers=1)))")
    failed = kernel.run(f"%%guarded_train\nraise {error}")
    stopped = kernel.run("%%guarded_train --timeout 0.5\nlist(DataLoader(Rows(queue.Queue().get)))")
    kernel.ok("broken.stop()")

    assert (trained.result, trained.alarms, trained.stderr) == ("2016", set(), "")
    assert ["KeyError('planted')" in notice for notice in trained.report["notices"]] == [True]
    assert failed.alarms == {code}
    assert stopped.error.startswith("TrainingStopped")
    assert kernel.ok("any(record.exc_info for record in logged)").result == "True"


def test_the_timeout_outlives_the_diagnoses_of_waits(kernel):
    kernel.ok(
        f"{SETUP}\nbroken = [break_part(code) for code in ('worker-stuck', 'cell-stuck', 'slow-loader')]"
    )
    kernel.ok("for each in broken: each.start()")

    cell = kernel.run(
        "%%guarded_train --timeout 0.5\nlist(DataLoader(Rows(queue.Queue().get), num_workers=1))"
    )
    kernel.ok("for each in reversed(broken): each.stop()")

    assert cell.error == "TrainingStopped: No batch came within the --timeout of 0.5 s."
