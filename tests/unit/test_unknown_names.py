"""A log does not name the dataset, and no name is made up for it."""

import io

import pytest

from nbguard.outside.explaining import explain
from nbguard.views import text

PICKLING = """Traceback (most recent call last):
  File "/usr/lib/python3.11/multiprocessing/popen_spawn_posix.py", line 47, in _launch
    reduction.dump(process_obj, fp)
  File "/usr/lib/python3.11/multiprocessing/reduction.py", line 60, in dump
    ForkingPickler(file, protocol).dump(obj)
"""


@pytest.mark.parametrize(
    ("log", "words"),
    [
        (PICKLING + "TypeError: cannot pickle '_thread.lock' object", "The dataset holds something"),
        (
            PICKLING + "_pickle.PicklingError: Can't pickle <function <lambda> at 0x7f>: "
            "attribute lookup <lambda> on __main__ failed",
            "Workers cannot load a lambda,",
        ),
        (
            "RuntimeError: Caught RuntimeError in DataLoader worker process 0.\n"
            "RuntimeError: Cannot re-initialize CUDA in forked subprocess.",
            "Keep the dataset on the CPU",
        ),
    ],
    ids=["unpicklable", "lambda", "cuda"],
)
def test_a_name_that_is_not_known_is_described(log, words):
    assert words in text.render(explain(io.BytesIO(log.encode())))
