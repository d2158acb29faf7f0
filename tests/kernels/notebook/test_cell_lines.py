"""Errors and crashes are placed at the notebook's own lines."""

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
