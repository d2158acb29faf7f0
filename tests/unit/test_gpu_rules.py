import pytest

from nbguard.gather.gpus import visible
from nbguard.model.evidence import Evidence, Gauge, Host, Loader, Reading
from nbguard.model.gpu import Gpu, GpuState, GpuWait
from tests.unit.scenes import process, verdicts


@pytest.mark.parametrize(
    ("seconds", "longest", "stuck"), [(59, 0, False), (60, 0, True), (99, 10, False), (100, 10, True)]
)
def test_a_synchronisation(seconds, longest, stuck):
    gpu = GpuState((Gpu(0, utilisation=100),), wait=GpuWait(seconds, longest))

    assert verdicts(Evidence(kernel=process("compute", 0), gpu=gpu)) == [("gpu-stuck", "warning")] * stuck


@pytest.mark.parametrize(
    ("gpu", "expected"),
    [
        (Gpu(0, throttles=("power cap",)), []),
        (Gpu(0, throttles=("hardware heat",), throttled_for=1), []),
        (Gpu(0, throttles=("heat",), throttled_for=30), [("gpu-throttled", "note")]),
        (Gpu(0, throttles=("power brake",), throttled_for=30), [("gpu-throttled", "warning")]),
        (Gpu(0, xids=(13, 43, 109)), []),
        (Gpu(0, xids=(63,)), [("gpu-hardware", "note")]),
        (Gpu(0, memory_used=99, memory_total=100), []),
    ],
)
def test_readings(gpu, expected):
    assert verdicts(Evidence(gpu=GpuState((gpu,)))) == expected


@pytest.mark.parametrize(("slope", "expected"), [(7, [("gpu-out-of-memory", "warning")]), (0, [])])
def test_tensors_that_pile_up(slope, expected):
    history = tuple(Reading(batch, batch, 900 + slope * (batch - 100)) for batch in range(0, 101, 5))
    host = Host((Gauge("gpu", 900, 1000, history),))

    assert verdicts(Evidence(loaders=(Loader(1, "Rows", batch=100, total=500),), host=host)) == expected


@pytest.mark.parametrize(
    ("setting", "indices"),
    [(None, [0, 1]), ("", []), ("1", [1]), ("1,7,0", [1]), ("0,0", []), ("GPU-b", [1]), ("GPU-", [])],
)
def test_visible_devices(setting, indices):
    assert [gpu.index for gpu in visible([Gpu(0, "GPU-a1"), Gpu(1, "GPU-b2")], setting)] == indices
