import pytest

from nbguard.culprit.scan import plan
from nbguard.probes.memory import MemoryProbe
from tests.cgroups import Cgroup

pytestmark = pytest.mark.linux


def test_spawned_workers_are_fewer_where_memory_is_short(tmp_path, monkeypatch):
    Cgroup(tmp_path, 2, limit=2**30)
    monkeypatch.setattr(plan, "memory_probe", lambda: MemoryProbe(tmp_path))

    assert plan.default_workers(8, "spawn") == 1
    assert plan.default_workers(8, "fork") == 8
