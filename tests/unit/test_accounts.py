"""What a reloaded page is told of a run."""

from dataclasses import replace

from nbguard.model.kernel import KernelStatus
from nbguard.model.report import Report
from nbguard.server.accounts import of_an_ending


def test_a_guard_that_has_just_ended_gets_time_for_its_last_report():
    status = KernelStatus(7, "not-guarded", run="7-a.1", age=0.2, idle=True, report=Report(state="running"))

    assert of_an_ending(status, "7-a.1").report.state == "running"
    assert of_an_ending(status, "7-a.2") is None
    assert of_an_ending(replace(status, age=60), "7-a.1") is None
    assert of_an_ending(replace(status, idle=False), "7-a.1") is None
