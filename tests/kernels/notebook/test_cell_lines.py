"""Errors and crashes are placed at the notebook's own lines."""

import IPython
import pytest

from nbguard.logs.last_words import fault_in
from nbguard.outside.recorded_run import saved_sources
from nbguard.record.reading import Record
from tests.kernel import Cell, Kernel

PLACE = """
from nbguard.model.code import own_frame
from nbguard.notebook.extension import current
frame = own_frame(current().session.failure.frames)
print(frame.label, frame.line, frame.source, frame.context_start, frame.context, sep="|")
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    started = Kernel(tmp_path_factory.mktemp("kernel"), prelude="import ctypes")
    yield started
    started.close()


def run(kernel, source):
    """Run a cell with its blank lines, and return its label."""
    cell = Cell(kernel, "pass").wait()
    cell.status = None
    cell.id = kernel.client.execute(source, stop_on_error=False)
    inputs = [each["content"] for each in cell.wait().messages if each["msg_type"] == "execute_input"]
    return f"Cell In[{inputs[-1]['execution_count']}]"


def place(kernel):
    return kernel.ok(PLACE).stdout.strip().split("|")


@pytest.mark.parametrize("top", ["\n", "%%capture"])
def test_an_error_has_the_lines_as_written(kernel, top):
    label = run(kernel, f"{top}\n%env A=b\n1 / 0\n\nx = 1")

    line = top.count("\n") + 3
    assert place(kernel)[:3] == [label, str(line), "1 / 0"]
    assert place(kernel)[4].endswith("'%env A=b', '1 / 0')")


def frames_of_death(kernel):

    (folder,) = kernel.records
    record = Record(folder)
    _, frames = fault_in(record.faults())
    return [frame for frame in saved_sources(record).frames(frames) if frame.origin == "user"]


@pytest.mark.linux
def test_a_dead_kernels_frames_have_context(start_kernel):
    kernel = start_kernel(prelude="import ctypes")
    earlier = run(kernel, "\ndef crash():\n    %env A=b\n    ctypes.string_at(0)\n")
    last = run(kernel, "\n%%guarded_train\ncrash()")

    outer, inner = frames_of_death(kernel)

    assert (outer.label, outer.line, outer.context) == (last, 3, ("%%guarded_train", "crash()"))
    assert (inner.label, inner.line, inner.context_start) == (earlier, 4, 2)
    assert inner.context == ("def crash():", "    %env A=b", "    ctypes.string_at(0)")


@pytest.mark.parametrize(
    ("source", "line"),
    [
        ("%%time\nx = 1\n1 / 0\ny = 2", 3),
        ("\n%%time\n\n1 / 0", 4),
        ("x = 1\n%time 1 / 0\n%time y = 2", 2),
        ("%%time\nx = 1\n%time 1 / 0", 3),
        ("%%timeit -n1 -r 1\n1 / 0", 2),
        ("%%prun -s time\nx = 1\n1 / 0", 3),
        ("%%capture\n%%time\nx = 1\n[1 / 0 for _ in 'a']", 4),
        ("%%time\n%%capture\nx = 1\n1 / 0", 4),
    ],
)
def test_an_error_under_a_timing_magic(kernel, source, line):
    if "%time 1" in source and IPython.version_info < (8,):
        pytest.skip("this IPython lets the cell go on after an error under %time")
    label = run(kernel, source)

    assert place(kernel)[:3] == [label, str(line), source.split("\n")[line - 1]]


def test_a_function_of_an_earlier_timed_cell_that_was_edited(kernel):
    run(kernel, "%%time\ndef divide():\n    return 1 / 1")
    label = run(kernel, "%%time\ndef divide():\n    return 2 / 0")
    run(kernel, "%%time\ndef other():\n    return 3\ndivide()")

    assert place(kernel)[:3] == [label, "3", "return 2 / 0"]


def test_no_line_is_shown_where_two_timed_cells_fit(kernel):
    first = run(kernel, "%%time\nclass A:\n    def get(self):\n        return 1 / 0\nold = A()")
    second = run(kernel, "%%time\nclass A:\n    def get(self):\n        return 1")
    run(kernel, "old.get()")

    label, line, source, *_ = place(kernel)
    assert (set(label.split(" or ")), line, source) == ({first, second}, "4", "")


@pytest.mark.linux
def test_a_crash_under_time(start_kernel):
    kernel = start_kernel(prelude="import ctypes")
    run(kernel, "%%time\ndef crash():\n    pass")
    earlier = run(kernel, "%%time\ndef crash():\n    ctypes.string_at(0)")
    last = run(kernel, "%%time\nx = 1\ncrash()")

    places = [(frame.label, frame.line, frame.source) for frame in frames_of_death(kernel)]

    assert places == [(last, 1, "%%time"), (last, 3, "crash()"), (earlier, 3, "ctypes.string_at(0)")]
