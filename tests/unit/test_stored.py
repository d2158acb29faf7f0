"""What a release has stored must open whole in every later one. Never change these samples; add new ones."""

import json
import os
import shutil
import time
from dataclasses import replace
from pathlib import Path

import pytest

from nbguard.model.codec import FormatError
from nbguard.model.report import MIME, Report
from nbguard.outside.explaining import explain
from nbguard.outside.lookout import Lookout
from nbguard.record import reading
from nbguard.record.flight import FlightRecord
from nbguard.record.owner import Owner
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
    status = Lookout().look(record)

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

    status = Lookout().look(record)

    assert (status.state, "is damaged" in status.problem) == ("unreadable", True)


def test_a_newer_report_is_refused():
    with pytest.raises(FormatError, match="Upgrade nbguard"):
        Report.from_json({"schema": 2})


def test_a_reused_pid_is_not_the_owner():
    owner = Owner.this_process()

    assert (owner.alive, replace(owner, started=owner.started - 1).alive) == (True, False)


def test_pruning_keeps_the_living_and_the_recent(tmp_path):
    me = Owner.this_process()
    records = [FlightRecord(tmp_path, owner, small=True) for owner in (me, *[replace(me, started=0)] * 2)]
    for record in records:
        os.close(record.faults), record.journal.close(), record.gpu.close()
    for record in records[:2]:
        os.utime(record.folder, (0, 0))

    reading.prune(tmp_path, time.time())

    assert set(reading.folders(tmp_path)) == {records[0].folder, records[2].folder}
