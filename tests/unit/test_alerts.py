"""The rules of alerts, their words, and the file of addresses."""

import random
from dataclasses import replace
from pathlib import Path

import pytest

import nbguard
from nbguard.alerts import addresses, commands, message, ration, switch
from nbguard.alerts.addresses import Address
from nbguard.alerts.events import Events
from nbguard.alerts.message import Message, Subject, compose
from nbguard.alerts.ration import Ration
from nbguard.alerts.switch import Activity, Switch
from nbguard.diagnoses.core.diagnosis import catalogue
from nbguard.model.checkpoint import Checkpoint
from nbguard.model.code import Excerpt
from nbguard.model.codec import NewerFormat
from nbguard.model.report import Finding, Report
from nbguard.record.place import address_file
from nbguard.views.redact import redact

SAMPLE = Path(__file__).parents[1] / "samples/addresses-format-1.txt"
CELL = Subject("/home/ada/train.ipynb", "Cell In[3]")
HOUR = 3600


def alarmed(code, title="A title", severity="warning", evidence=(), **more):
    return Report((Finding(code, severity, title, evidence, (), **more),))


HEALTHY = Report()
STUCK = alarmed("worker-stuck")
FROZEN = alarmed("kernel-frozen")


def told(*stretches, quiet_for=0, interrupted_at=-999, silent=True):
    """The events and their times, for stretches of (seconds, report)."""
    events = Events()
    reports = [report for seconds, report in stretches for _ in range(seconds)]
    found = []
    for now, report in enumerate(reports):
        since = now - interrupted_at if now >= interrupted_at else 999
        silence = now if silent else 0
        if event := events.see(
            report, now, may_tell=now >= quiet_for, silent_for=silence, since_interrupt=since
        ):
            found.append((event, now))
    return found


def test_a_hang_is_told_once_and_so_is_its_clearing():
    assert told((10, HEALTHY), (500, STUCK), (60, HEALTHY)) == [("stuck", 13), ("cleared", 512)]
    assert told((50, STUCK), (1, HEALTHY), (50, FROZEN)) == [("stuck", 3)]


def test_a_hang_in_the_first_minute_is_told_only_if_it_outlasts_it():
    assert told((100, STUCK), quiet_for=60) == [("stuck", 60)]
    assert told((50, STUCK), (50, HEALTHY), quiet_for=60) == []


def test_an_alarm_for_which_the_cell_is_being_stopped_is_left_to_its_end():
    stopping = alarmed("batch-lost", stop="cannot-finish")

    assert told((8, stopping)) == []
    assert told((60, stopping)) == [("stuck", 10)]  # as under --observe


def test_a_warning_is_told_once_and_a_note_never():
    full = alarmed("disk-full")

    assert told((10, full), (10, HEALTHY), (10, full)) == [("warning", 3)]
    assert told((99, alarmed("kernel-frozen", severity="note"))) == []


def test_a_freeze_that_the_sender_slept_through_is_not_told():
    assert told((5, FROZEN), silent=False) == []


def test_a_hang_that_the_user_interrupts_has_not_cleared():
    assert told((20, STUCK), (99, HEALTHY), interrupted_at=19) == [("stuck", 3)]


def test_run_all_sends_a_few_and_then_the_last():
    limit = Ration()
    sent = [limit.offer(Message("finished", str(cell), elapsed=70), cell * 70) for cell in range(30)]

    assert [each.title for each in sent if each] == ["0", "1", "2", "3", "4", "5"]
    assert limit.due(2040, idle_for=1) is None
    last = limit.due(2050, idle_for=11)
    assert (last.title, last.lines) == (
        "29",
        ("Left out to send fewer alerts: 23 earlier messages (23 finished).",),
    )
    assert limit.due(2060, idle_for=21) is None


@pytest.mark.parametrize("last", [Message("finished", "", elapsed=6 * HOUR), Message("died", "", elapsed=61)])
def test_no_flood_swallows_a_death_or_the_end_of_a_long_run(last):
    limit = Ration()
    for now in range(100):
        limit.offer(Message("warning", ""), now)
        limit.due(now, idle_for=99)

    assert limit.offer(last, 100).event == last.event


def test_a_hang_that_was_held_back_clears_in_silence():
    limit = Ration()
    for now in range(ration.MOST_IN_AN_HOUR):
        limit.offer(Message("warning", ""), now)

    assert limit.offer(Message("stuck", ""), 10) is None
    assert limit.offer(Message("cleared", ""), 20) is None
    assert limit.due(2 * HOUR, idle_for=0) is None


@pytest.mark.parametrize(
    ("length", "pause"), [(10, 0), (10, 20), (70, 20), (600, 60), (1810, 20), (86390, 10)]
)
def test_a_day_of_cells_stays_well_within_ntfys_limit(length, pause):
    limit = Ration()
    delayed = Switch()
    messages = []
    requests = []
    for now in range(0, 24 * HOUR, 10):
        into = now % (length + pause)
        activity = Activity(into + 10, 0) if into < length else Activity(0, into - length + 10)
        ended = into + 10 == length and limit.offer(Message("finished", "", elapsed=length), now)
        if ended or limit.due(now, activity.idle_for):
            messages.append(now)
        if step := delayed.next_step(now, activity):
            delayed.note(step, now, worked=True)
            requests.append(now)
        assert not delayed.is_set or now - requests[-1] < switch.DELAY_S - 600

    assert messages
    assert len(messages) + len(requests) <= 160
    assert max(sum(0 <= at - start < HOUR for at in messages) for start in messages) <= 8


def test_a_request_that_fails_is_made_again():
    delayed = Switch()
    running = Activity(100, 0)
    delayed.note("post", 0, worked=False)

    assert [delayed.next_step(now, running) for now in (30, 61)] == [None, "post"]
    assert delayed.next_step(61, Activity()) == "withdraw"  # it may have arrived


@pytest.mark.parametrize(
    ("code", "title"),
    [
        ("bad-sample", "Rank 1: Sample 3 could not be loaded: scans/PRIVATE.png"),
        ("label-out-of-range", "Sample 3 has label PRIVATE, but the model scores 10 classes (0 to 9)"),
        ("loss-not-finite", "The loss became nan at step 1,200, because sample 3 holds PRIVATE"),
        ("worker-stuck", "A pool's worker is stuck on 'PRIVATE': the cell has waited 12 s for it"),
        ("worker-killed", "A pool's worker was killed by SIGKILL on ('PRIVATE', 3)"),
    ],
)
def test_a_message_holds_no_samples_data(code, title):
    evidence = (
        "ValueError: PRIVATE",
        "Last words: PRIVATE",
        "At Cell In[2], line 4: f('PRIVATE')  # PRIVATE",
    )
    excerpt = Excerpt("Cell In[2], line 4", 4, 3, ("PRIVATE = 1", "f('PRIVATE')  # PRIVATE"))
    report = replace(alarmed(code, title, evidence=evidence, excerpt=excerpt), printed=("PRIVATE",))
    report = replace(report, error="KeyError: PRIVATE", where="PRIVATE")

    said = compose("failed", CELL, report).body

    assert "PRIVATE" not in said
    assert f"[{code}]" in said
    assert 'At Cell In[2], line 4: f("…")' in said


def test_the_codes_that_get_other_words_exist():
    assert {*message.PLAIN_TITLES, *message.CUT_TITLES} <= set(catalogue())


def test_a_message_is_redacted_short_and_calls_nobody():
    excerpt = Excerpt("/home/ada/data.py, line 8", 8, 7, ("def f():", "    login(token)"))
    report = alarmed("cell-stuck", f"hf_{'a' * 30} \x1b[31m{'long ' * 9000}", excerpt=excerpt)
    report = replace(report, checkpoint=Checkpoint(at=1, age=90))

    said = compose("stuck", Subject("C:\\work\\@everyone\n.ipynb"), report)

    assert said.title == "@\N{ZERO WIDTH SPACE}everyone .ipynb is stuck"
    assert said.lines[0].startswith("[removed] long")
    assert said.lines[1] == "At ~/data.py, line 8: login(token)"
    assert "checkpoint 1 min 30 s old" in said.lines[2]
    assert len(said.body) < 400


@pytest.mark.parametrize(
    "text",
    [
        "Apprise().add('ntfy://SECRET')",
        "tgram://123456:SECRET/789",
        "json://example.org:8000/SECRET",
        "requests.post('https://ntfy.sh/SECRET')",
        "https://hooks.slack.com/services/T0/B0/SECRET",
        "https://discord.com/api/webhooks/1/SECRET",
        "NBGUARD_NOTIFY=https://example.org/SECRET",
        "it is https://example.net/in-the-variable-SECRET.",
    ],
)
def test_the_forum_report_has_no_address(text):
    assert "SECRET" not in redact(
        text, {"NBGUARD_NOTIFY": "x://y, https://example.net/in-the-variable-SECRET"}
    )


def test_other_urls_and_paths_stay():
    text = "s3://bucket/a tcp://10.0.0.1:29500 https://pytorch.org/docs git+ssh://host/a lib/hooks/timer.py"

    assert redact(text, {}) == text


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_CONFIG_DIR", str(tmp_path))
    address_file().parent.mkdir()
    return address_file()


def test_the_stored_sample_is_read_and_written_alike(file):
    file.write_bytes(SAMPLE.read_bytes())

    found = addresses.stored()
    addresses.store(found)

    assert [each.url for each in found] == ["json://127.0.0.1:9/first", "ntfy://127.0.0.1:9/second"]
    assert file.read_text() == SAMPLE.read_text()
    assert list(file.parent.iterdir()) == [file]
    assert "first" not in repr(found)


@pytest.mark.parametrize("seed", range(30))
def test_a_file_that_was_edited_by_hand_reads_like_a_clean_one(file, seed):
    pick = random.Random(seed).choice
    urls = [
        "https://ntfy.sh/a",
        "mailto://me:p#w@example.org?to=a@b.org,c@d.org&from=My Name",
        "slack://a/b/#c",
    ]
    lines = [pick(["", "# json://old/one", SAMPLE.read_text().splitlines()[0]])]
    for url in urls:
        quoted = pick(
            ["{}", "'{}'", '"{}"', "\N{LEFT DOUBLE QUOTATION MARK}{}\N{RIGHT DOUBLE QUOTATION MARK}"]
        )
        lines += [
            pick(["", "  ", "\t"]) + quoted.format(url) + pick(["", " ", ",", "  # mine"]),
            pick(["", " "]),
        ]
    file.write_bytes(pick(["\n", "\r\n"]).join(lines).encode(pick(["utf-8", "utf-8-sig", "utf-16"])))

    assert [each.url for each in addresses.stored()] == urls


def test_the_variable_holds_several_addresses():
    found = addresses.parse("a://1, 'b://2';ntfy.sh/3 a://1\nd://4")

    assert [each.url for each in found] == ["a://1", "b://2", "https://ntfy.sh/3", "d://4"]
    assert Address("no-scheme-secret").masked == "***"


def test_a_newer_file_is_refused_and_left_alone(file):
    file.write_text("# nbguard addresses, format 2\n")

    with pytest.raises(NewerFormat):
        addresses.stored()
    with pytest.raises(commands.NotifyError, match="Upgrade nbguard"):
        commands.run(["remove"], "nbguard", str)
    assert file.exists()


def test_removing_one_address_and_the_doctors_line(file):
    assert commands.check().fix == "nbguard notify add"
    addresses.store([Address("json://127.0.0.1:9/a"), Address("form://127.0.0.1:9/b")])

    with pytest.raises(commands.NotifyError, match="No address has the number 3"):
        commands.run(["remove", "3"], "nbguard", str)
    commands.run(["remove", "1"], "nbguard", str)

    assert addresses.stored() == [Address("form://127.0.0.1:9/b")]
    pytest.importorskip("apprise")
    assert (commands.check().status, commands.check().detail) == ("ok", "sent to form://***")


def test_an_address_in_place_of_the_option_is_refused_and_not_shown():
    with pytest.raises(ValueError, match="notify must be True or False") as raised:
        nbguard.guard(notify="ntfy://SECRET")

    assert "SECRET" not in str(raised.value)
