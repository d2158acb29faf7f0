"""What rank 0 makes of the statuses in the job's store. The store is a dictionary, and time is a number."""

import collections
import json
import random
from dataclasses import replace
from pathlib import Path

import pytest

from nbguard import cli
from nbguard.actions.share import describe
from nbguard.diagnoses.core.engine import diagnose
from nbguard.diagnoses.core.rank_names import numbers
from nbguard.diagnoses.core.status import rank_0_alerts, rank_statuses
from nbguard.model.code import Error, Frame
from nbguard.model.codec import FormatError, NewerFormat
from nbguard.model.evidence import Distributed, Evidence, Rank
from nbguard.model.process import Death
from nbguard.model.ranks import ON_THE_GPU, Collective, Place, Recorded
from nbguard.model.report import Finding, Fix, Report
from nbguard.nodes import flight_recorder, status
from nbguard.nodes.connection import Connection
from nbguard.nodes.job import Job
from nbguard.nodes.roster import Roster, pulse
from nbguard.nodes.status import Alarm, Call, Line, Status
from nbguard.views import html, text
from nbguard.views.redact import redact
from tests.unit.scenes import process

SAMPLE = Path(__file__).parents[1] / "samples" / "rank-status-format-1.json"
LINE = Line("train.py", 7, "load", "lock.acquire()")
WAITING = Status(0, "", call=Call("all_reduce", 30, group="0"), line=Line("train.py", 20, "fit", "step()"))
BLOCKED = Status(0, "", blocked=True, still_for=30, line=LINE)
BUSY = Status(0, "", line=LINE)
ECHO = Error("RuntimeError", "Connection closed by peer")


class DictionaryStore:
    def __init__(self):
        self.values = {}
        self.queues = collections.Counter()
        self.values_read = 0

    def check(self, keys):
        return all(key in self.values or self.queues[key] for key in keys)

    def multi_get(self, keys):
        self.values_read += len(keys)
        return [self.values[key] for key in keys]

    def compare_set(self, key, expected, desired):
        if key not in self.values and not expected:
            self.values[key] = desired.encode()
        return self.values.get(key, expected.encode())

    def add(self, key, amount):
        self.values[key] = self.values.get(key, 0) + amount
        return self.values[key]

    def queue_push(self, key, value):
        self.queues[key] += 1


class Simulation:
    """A job whose rank 0 is in all_reduce. `others` are its other ranks, with None for one with no guard."""

    def __init__(self, *others, ping=1):
        self.job = Job(0, len(others) + 1, host="first", node="0")
        self.others = dict(enumerate(others, 1))
        self.store = DictionaryStore()
        self.connection = Connection.__new__(Connection)
        self.connection.store = self.store
        self.roster = Roster(self.job)
        self.now = 0
        self.ping = ping
        self.life = "0-0000000a"

    def write(self):
        for rank, state in self.others.items():
            if state:
                data = status.dumps(replace(state, rank=rank, host=f"node-{rank // 8}"), str)
                self.store.values[self.job.status_key(rank, self.life)] = data
                self.store.values[self.job.pulse_key(rank)] = pulse(self.life, self.now, self.ping).encode()

    def run(self, seconds, in_full=True, answers_pings=False):
        for _ in range(seconds):
            self.now += 1
            self.write()
            self.roster.read(self.connection, self.now, in_full)
            if answers_pings:
                self.store.queues.clear()
        return self

    def evidence(self, seconds=30, **place):
        fields = {"collective": Collective("all_reduce", seconds, group="0"), **place}
        own = Place(rank=0, world=self.job.world, **fields)
        remote = self.roster.ranks(self.now)
        return Evidence(kernel=process("compute", 0), distributed=Distributed(own, remote=remote))

    def findings(self, seconds=30, **place):
        return diagnose(self.evidence(seconds, **place), lambda name, step, call, fallback: call())

    def alarms(self, seconds=30, **place):
        return [finding for finding in self.findings(seconds, **place) if finding.alarm]


def test_a_blocked_rank_is_named_with_its_host_and_line():
    (finding,) = Simulation(WAITING, BLOCKED).run(2).findings()

    assert finding.title == "Rank 2 (node-0) never came to all_reduce, where ranks 0, 1 waited 30 s"
    assert "Rank 2 (node-0) is blocked, at train.py, line 7, in load: lock.acquire()" in finding.evidence
    assert "(node-0)" in finding.fixes[0].summary


@pytest.mark.parametrize(
    "others",
    [
        (BUSY,),
        (None,),
        (BLOCKED, BUSY),
        (replace(BLOCKED, still_for=2),),
        (replace(BUSY, state="finished", one_block=True),),
        (WAITING, None),
    ],
    ids=["at work", "no guard", "another can move", "just blocked", "left its block", "waits for the unseen"],
)
def test_a_long_wait_for_a_rank_that_may_come_is_only_a_note(others):
    (finding,) = Simulation(*others).run(20).findings(seconds=600)

    assert (finding.code, finding.severity) == ("rank-stuck", "note")


def fallen_silent(**settings):
    simulation = Simulation(BUSY, **settings).run(2)
    simulation.others[1] = None
    return simulation


def test_a_silent_rank_that_takes_no_ping_has_stopped_answering():
    simulation = fallen_silent()

    assert simulation.run(7).alarms() == []
    (finding,) = simulation.run(2).alarms()
    assert finding.title.startswith("Rank 1 (node-0) stopped answering")
    assert all("node-0" in fix.summary for fix in finding.fixes)


def test_a_silent_rank_that_takes_its_ping_only_holds_the_gil():
    simulation = fallen_silent().run(600, answers_pings=True)

    assert simulation.findings() == ()
    assert "in a long call that holds the GIL" in simulation.findings(600)[0].evidence[-1]
    assert simulation.alarms(600) == []


def test_a_second_reader_does_not_send_the_same_ping_again():
    simulation = fallen_silent().run(9, answers_pings=True)
    simulation.roster = Roster(simulation.job)
    simulation.others[1] = BUSY
    simulation.run(2).others[1] = None

    assert simulation.run(60).alarms() == []


def test_a_silent_rank_that_cannot_be_pinged_gets_a_note():
    (finding,) = fallen_silent(ping=0).run(11).findings()

    assert (finding.severity, finding.title[-19:]) == ("note", "for rank 1 (node-0)")


def test_time_in_which_the_reader_had_no_answers_is_not_silence():
    simulation = fallen_silent()

    for _ in range(20):
        simulation.now += 100
        simulation.run(1)

    assert simulation.findings() == ()


def test_a_rank_that_speaks_again_is_cleared():
    simulation = fallen_silent().run(20)
    simulation.others[1] = BUSY

    assert simulation.run(1).findings() == ()


def test_a_status_from_before_a_restart_is_never_believed():
    simulation = Simulation(BLOCKED)
    simulation.write()
    simulation.others[1] = None

    assert simulation.run(30).roster.ranks(simulation.now) == ()
    simulation.life = "1-0000000b"
    simulation.others[1] = BUSY
    assert [rank.remote.blocked for rank in simulation.run(1).roster.ranks(simulation.now)] == [False]


def test_a_status_that_is_out_of_date_accuses_nobody():
    simulation = Simulation(BLOCKED).run(2)
    simulation.now += 4

    assert simulation.alarms() == []


@pytest.mark.parametrize(
    ("theirs", "is_a_mismatch"),
    [
        (Recorded("0", 5, "broadcast", "[3]"), True),
        (Recorded("0", 5, "all_reduce", "[4]"), True),
        (Recorded("0", 5, "all_reduce", "[3]"), False),
        (Recorded("0", 4, "broadcast", "[3]"), False),
        (Recorded("1", 5, "broadcast", "[3]"), False),
        (None, False),
    ],
)
def test_the_flight_recorder_shows_a_mismatch_that_the_stacks_hide(theirs, is_a_mismatch):
    other = Status(0, "", nccl=True, call=Call(ON_THE_GPU, 30), recorded=theirs)
    mine = {"collective": Collective(ON_THE_GPU, 30), "recorded": Recorded("0", 5, "all_reduce", "[3]")}

    assert bool(Simulation(other).run(2).alarms(nccl=True, **mine)) == is_a_mismatch


def test_the_first_open_collective_is_picked_from_the_flight_recorder():
    entry = {"is_p2p": False, "process_group": ["0", ""], "input_sizes": [[3]], "state": "scheduled"}
    entry["profiling_name"] = "gloo:all_reduce"
    entries = [entry | {"collective_seq_id": number, "retired": number < 2} for number in (1, 2, 3)]

    assert flight_recorder.pick({"entries": entries}) == Recorded("0", 2, "all_reduce", "[3]")
    assert flight_recorder.pick({}) is None


def test_a_remote_ranks_stuck_worker_is_the_one_finding():
    other = replace(BUSY, alarms=(Alarm("worker-stuck", "warning", "Worker 0 is stuck"),))

    (finding,) = Simulation(other).run(2).findings(seconds=8)

    assert (finding.code, finding.title) == ("worker-stuck", "Rank 1 (node-0): Worker 0 is stuck")
    assert finding.evidence[-1].startswith("Also: Rank 1 (node-0) never came to all_reduce")
    assert [fix.summary[-9:] for fix in finding.fixes] == ["on node-0"]


def test_a_lost_connection_is_blamed_on_the_rank_that_died():
    evidence = Simulation(BUSY, BUSY).run(2).evidence(collective=None)
    alive, dead = evidence.distributed.remote
    remote = alive, replace(dead, alive=False, death=Death(None))

    (finding,) = diagnose(
        replace(evidence, error=ECHO, distributed=replace(evidence.distributed, remote=remote))
    )

    assert (finding.code, finding.title[:20]) == ("rank-crashed", "Rank 2 (node-0) died")


def test_a_cell_takes_its_readers_verdict_and_leaves_the_alert_to_rank_0():
    evidence = Simulation(BLOCKED).run(2).evidence(sees_the_job=True, rank_0_alerts=True)
    report = Report(diagnose(evidence), ranks=rank_statuses(evidence.distributed))
    cell = Evidence(distributed=Distributed(ranks=(Rank(100, evidence, report),)))

    findings = diagnose(cell)

    assert [finding.title for finding in findings] == [report.findings[0].title]
    assert [line.name for line in rank_statuses(cell.distributed)] == ["Rank 0", "Rank 1 (node-0)"]
    assert rank_0_alerts(cell.distributed, findings)
    assert not rank_0_alerts(cell.distributed, (Finding("disk-full", "error", "", (), ()),))


def test_a_thousand_ranks_fold_into_a_few_lines():
    others = [WAITING] * 999
    others[611] = BLOCKED
    simulation = Simulation(*others).run(2)

    report = Report(simulation.findings(), ranks=rank_statuses(simulation.evidence().distributed))

    assert report.findings[0].title.startswith(
        "Rank 612 (node-76) never came to all_reduce, where ranks 0-611, 613-999 waited"
    )
    assert [line.name for line in report.ranks] == ["Rank 612 (node-76)", "Ranks 1-611, 613-999 (125 hosts)"]
    assert len(json.dumps(report.to_json())) < 4000


def test_a_reader_that_trains_decodes_only_a_few_statuses_in_a_round():
    simulation = Simulation(*[BUSY] * 200).run(2, in_full=False)

    assert len(simulation.roster.ranks(simulation.now)) == 8
    assert len(simulation.run(24, in_full=False).roster.ranks(simulation.now)) == 200


def test_scattered_numbers_are_cut_short():
    assert numbers(range(0, 1000, 2)) == "Ranks 0, 2, 4, 6, 8, 10, 12, 14 and 492 more"


def test_only_redacted_text_and_no_fix_goes_into_the_store():
    secret = "hf_" + "a" * 30
    frames = (Frame("/home/ada/train.py", 3, "fit", f"login('{secret}')", "user"),)
    finding = Finding(
        "disk-full", "error", f"{secret} is full", ("x" * 230 + " " + secret,), (Fix("", "rm x"),)
    )
    evidence = Evidence(error=Error("OSError", f"https://ada:{secret}@example.org"))

    data = status.dumps(describe(Job(1, 2, host="b"), Report((finding,)), evidence, frames), redact).decode()

    assert [word for word in ("hf_a", "ada", "rm x") if word in data] == []
    assert "train.py" in data


def test_a_status_does_not_grow_with_the_job_or_with_its_text():
    place = Place(collective=Collective("all_reduce", 9, needs=tuple(range(5000)), group="0"))
    findings = (Finding("disk-full", "error", "😀" * 9999, ("😀" * 9999,) * 99, ()),) * 99
    evidence = Evidence(distributed=Distributed(place))

    data = status.dumps(describe(Job(1, 5000), Report(findings), evidence, ()), str)

    assert status.loads(data).call == Call("all_reduce", 9, group="0")


def test_the_sample_of_format_1_opens():
    found = status.loads(SAMPLE.read_bytes())

    assert (found.rank, found.host, found.line.number, found.call.name) == (3, "node-b", 41, "all_reduce")
    assert (found.recorded.number, found.alarms[0].code) == (118, "disk-full")


def test_a_newer_format_and_a_large_value_are_refused():
    with pytest.raises(NewerFormat):
        status.loads(b'{"format": 2}')
    with pytest.raises(FormatError, match="limit"):
        status.loads(SAMPLE.read_bytes() + b" " * status.MOST_BYTES)


GARBAGE = [None, True, -1, 0, 10**400, 1e308, float("nan"), "", [], [[[[[[[[]]]]]]]], {}, [10**9], "failed"]
GARBAGE += ["\x1b[2J<script>\n\ud800\u202e`$(x)`", "x" * 3000, "recv", "worker-stuck", "kernel-died", 30]


def spoiled(value, chance):
    if chance.random() < 0.04:
        return chance.choice(GARBAGE)
    if isinstance(value, dict):
        return {key: spoiled(each, chance) for key, each in value.items() if chance.random() > 0.04}
    if isinstance(value, list):
        return [spoiled(each, chance) for each in value]
    return value


@pytest.mark.parametrize("seed", range(4))
def test_garbage_in_the_store_is_dropped_or_stays_text(seed):
    chance = random.Random(seed)
    sample = json.loads(SAMPLE.read_text()) | {"rank": 1, "error_kind": "OSError"}
    believed = 0
    for _ in range(150):
        simulation = Simulation(BUSY).run(2)
        simulation.others[1] = None
        data = json.dumps(spoiled(sample, chance)).encode()
        data = chance.choice(
            [data, data, data, data[: chance.randrange(len(data))], chance.randbytes(50), b"[" * 8000]
        )
        beat = chance.choice([pulse(simulation.life, 99, 1).encode()] * 9 + [chance.randbytes(20)])
        simulation.store.values[simulation.job.status_key(1, simulation.life)] = data
        simulation.store.values[simulation.job.pulse_key(1)] = beat
        evidence = simulation.run(chance.choice([1, 12])).evidence()

        report = Report(simulation.findings(seconds=99), ranks=rank_statuses(evidence.distributed))

        believed += len(evidence.distributed.remote)
        assert "<script>" not in html.render(report)
        assert text.render(report).replace("\n", "").isprintable()
        assert len(json.dumps(report.to_json(), allow_nan=False)) < 12_000
        assert not any(line.pid for line in report.ranks)
        for finding in report.findings:
            assert not finding.stop
            assert not any(fix.code or fix.cell or fix.action for fix in finding.fixes)
    assert believed > 10


def test_the_launcher_refuses_to_resume(capsys):
    assert cli.main(["torchrun", "--nnodes=2", "--resume", "train.py"]) == 1
    assert "keeps no checkpoint of ranks" in capsys.readouterr().err
