import pytest

from nbguard.diagnoses.core.engine import diagnose
from nbguard.guarding.history import History
from nbguard.model.code import Error
from nbguard.model.evidence import Evidence, Gauge, Host, Loader, Reading
from nbguard.probes.memory import MemoryProbe
from tests.cgroups import Cgroup
from tests.unit.scenes import verdicts

MIB = 2**20


def rising(resource, curve, total=1000, ours=True, at=100):
    history = tuple(Reading(batch, batch, curve(batch)) for batch in range(0, 101, 5))
    gauge = Gauge(resource, history[-1].used, 1000, history, "the kernel", ours, at)
    return Evidence(
        loaders=(Loader(1, "Rows", num_workers=2, epoch=1, batch=100, total=total),), host=Host((gauge,))
    )


@pytest.mark.parametrize(
    ("resource", "code"),
    [("descriptors", "too-many-open-files"), ("shm", "shared-memory-full"), ("memory", "out-of-memory")],
)
def test_a_steady_rise_to_the_limit_is_a_warning(resource, code):
    assert verdicts(rising(resource, lambda batch: 8 * batch)) == [(code, "warning")]


@pytest.mark.parametrize(
    "evidence",
    [
        rising("memory", lambda batch: 900),
        rising("memory", lambda batch: min(900, 15 * batch)),
        rising("memory", lambda batch: 900 if batch > 80 else 100 + batch),
        rising("memory", lambda batch: 8 * batch, total=110),
        rising("memory", lambda batch: 8 * batch, ours=False),
        rising("memory", lambda batch: min(720, 8 * batch)),
        rising("memory", lambda batch: 8 * batch, at=120),
    ],
    ids=[
        "high and flat",
        "a cache that filled",
        "one step",
        "the epoch ends first",
        "another program",
        "lately level",
        "no more batches",
    ],
)
def test_lookalikes_are_silent(evidence):
    assert verdicts(evidence) == []


def test_a_forecast_that_has_lapsed_leaves_the_card():
    forecast, history = diagnose(rising("memory", lambda batch: 8 * batch)), History()

    assert history.update(forecast, now=100, progress=100) == history.update((), now=101, progress=101) != ()
    assert history.update((), now=104, progress=104) == ()
    assert history.update(forecast, now=105, progress=105, state="finished") == ()


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (
            Error("OSError", "[WinError 1455] Le fichier de pagination est insuffisant"),
            "windows-commit-limit",
        ),
        (
            Error("RuntimeError", "Couldn't open shared file mapping: <a>, error code: <1455>"),
            "windows-commit-limit",
        ),
        (Error("RuntimeError", "received 0 items of ancdata"), "too-many-open-files"),
        (Error("MemoryError", ""), "out-of-memory"),
        (Error("KeyError", "1455"), None),
    ],
)
def test_errors_that_name_a_limit(error, code):
    assert verdicts(Evidence(error=error)) == ([(code, "error")] if code else [])


@pytest.mark.parametrize(("version", "cache"), [(1, "total_inactive_file"), (2, "inactive_file")])
def test_the_page_cache_does_not_count_as_used(tmp_path, version, cache):
    group = Cgroup(tmp_path, version, limit=100 * MIB)
    group.usage.write_text(str(90 * MIB))
    (group.folder / "memory.stat").write_text(f"{cache} {60 * MIB}\n")

    assert MemoryProbe(tmp_path).read()[:2] == (30 * MIB, 100 * MIB)


def test_a_cgroup_with_no_limit_leaves_the_machines(tmp_path):
    Cgroup(tmp_path, 2, limit="max")

    assert MemoryProbe(tmp_path).read()[2] == "this machine"
