"""What a release has stored must open whole in every later one. Never change these samples; add new ones."""

import json
import os
import shutil
import time
from dataclasses import replace
from pathlib import Path

import pytest

from nbguard.diagnoses.core.engine import diagnose
from nbguard.diagnoses.core.status import verdict
from nbguard.model.codec import FormatError
from nbguard.model.evidence import Death, Ending
from nbguard.model.exits import signal_name
from nbguard.model.report import MIME, Report
from nbguard.outside.explaining import explain
from nbguard.outside.status_reader import StatusReader
from nbguard.record import reading
from nbguard.record.flight import FlightRecord
from nbguard.record.owner import Owner
from nbguard.views import markdown
from nbguard.views.bundle import bundle

SAMPLES = Path(__file__).parents[1] / "samples"


@pytest.fixture
def record(tmp_path):
    shutil.unpack_archive(SAMPLES / "record-format-1.zip", tmp_path)
    (folder,) = reading.folders(tmp_path)
    return folder


def within(stored, now):
    if isinstance(stored, dict):
        return all(key in now and within(value, now[key]) for key, value in stored.items())
    if isinstance(stored, list):
        return len(stored) == len(now) and all(map(within, stored, now))
    return stored == now


def test_a_saved_notebooks_report():
    path = SAMPLES / "report-schema-1.ipynb"
    stored = json.loads(path.read_bytes())["cells"][0]["outputs"][0]["data"][MIME]

    with path.open("rb") as file:
        report = explain(file)

    assert within(stored, report.to_json())
    assert stored["findings"][0]["title"] in bundle(report)["text/html"]


def test_a_dead_kernels_record(record):
    status = StatusReader().look(record)

    (finding,) = status.report.findings
    assert (status.state, finding.code, len(status.timeline) > 1) == ("died", "kernel-crashed", True)
    for words in ("SIGABRT", "Last words: free(): invalid pointer", "in step: os.abort()", "batch 51 of 64"):
        assert words in "\n".join(finding.evidence)
    assert within(
        json.loads((record / "state.json").read_bytes())["report"],
        reading.Record(record).state.report.to_json(),
    )


@pytest.mark.parametrize("name", ["owner.json", "state.json", "end.json", "journal.ring", "stderr.ring"])
@pytest.mark.parametrize(
    "content", [b"", b"[]", b'{"format": 1, "run": 2, "pid": [], "at": "x", "report": 3}']
)
def test_a_damaged_record_says_so(record, name, content):
    (record / name).write_bytes(content)

    status = StatusReader().look(record)

    assert (status.state, "is damaged" in status.problem) == ("unreadable", True)


def test_a_newer_releases_values_show_as_unknown(record):
    state = json.loads((record / "state.json").read_bytes())
    finding = {"code": "new", "severity": "grave", "title": "Its title", "evidence": [], "stop": "new"}
    worker = {"id": 0, "pid": 1, "health": "dozing"}
    state["report"] |= {
        "state": "resuming",
        "findings": [finding | {"fixes": [{"summary": "Its fix", "action": "new"}]}],
        "loaders": [{"key": 1, "name": "", "dataset": "Rows", "workers": [worker]}],
    }
    state["evidence"]["host"]["gauges"].append({"resource": "disk", "used": 1, "limit": 2})
    (record / "state.json").write_text(json.dumps(state))

    report = Report.from_json(state["report"])

    assert (report.state, report.findings[0].severity, report.loaders[0].workers[0].health) == (
        "unknown",
    ) * 3
    for view in (bundle(report)["text/plain"], bundle(report)["text/html"], markdown.render(report)):
        assert all(words in view for words in ("Its title", "Its fix", "unknown"))
    assert verdict(report) == "stuck"
    assert StatusReader().look(record).report.findings[0].code == "kernel-crashed"


@pytest.mark.parametrize(
    ("words", "exit_code", "code"),
    [
        ("MKL FATAL ERROR", 2, "kernel-crashed"),
        ("OMP: Error #15: Initializing libiomp5md.dll", -6, "duplicate-openmp"),
        ("OMP: Error #15: Initializing libiomp5md.dll", None, "duplicate-openmp"),
        ("Could not load library libcudnn_cnn_infer.so.8", -6, "cuda-library-missing"),
        ("  what():  std::bad_alloc", -6, "out-of-memory"),
        ("  what():  std::bad_alloc", None, "kernel-killed"),
        ("MemoryError", -9, "kernel-killed"),
    ],
)
def test_other_endings_of_the_recorded_run(record, words, exit_code, code):
    ending = Ending(Death(exit_code, signal_name(exit_code)), (words,), oom_kills=0)

    (finding,) = diagnose(replace(reading.Record(record).evidence, ending=ending))

    assert finding.code == code


def test_pruning_a_shared_folder_leaves_others_files(tmp_path):
    gone = FlightRecord(tmp_path, replace(Owner.this_process(), started=0), small=True)
    gone.close(), gone.journal.close(), gone.gpu.close()
    (tmp_path / "2024-photos").mkdir()

    reading.prune(tmp_path, time.time() + 2 * reading.KEEP_S, shared=True)

    assert os.listdir(tmp_path) == ["2024-photos"]


def test_a_newer_report_is_refused():
    with pytest.raises(FormatError, match="Upgrade nbguard"):
        Report.from_json({"schema": 2})


def test_a_reused_pid_is_not_the_owner(tmp_path):
    owner = Owner.this_process()
    earlier = replace(owner, started=owner.started - 1)

    assert owner.is_alive(tmp_path / "journal")
    assert not earlier.is_alive(tmp_path / "journal")


@pytest.mark.linux
def test_the_owner_lives_after_a_step_of_the_clock(tmp_path):
    owner = Owner.this_process()
    before_the_step = replace(owner, started=owner.started - 3600)

    with open(tmp_path / "journal", "w"):
        assert before_the_step.is_alive(tmp_path / "journal")


def test_pruning_keeps_the_living_and_the_recent(tmp_path):
    me = Owner.this_process()
    records = [FlightRecord(tmp_path, owner, small=True) for owner in (me, *[replace(me, started=0)] * 2)]
    for record in records:
        os.close(record.faults), record.journal.close(), record.gpu.close()
    for record in records[:2]:
        os.utime(record.folder, (0, 0))

    reading.prune(tmp_path, time.time())

    assert set(reading.folders(tmp_path)) == {records[0].folder, records[2].folder}
