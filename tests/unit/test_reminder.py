"""The reminder's rules, with a clock and a channel of the test's own."""

import json
from types import SimpleNamespace

import pytest

from nbguard.model.report import Finding, Report
from nbguard.notebook import outputs, reminder

STUCK = Finding("worker-stuck", "warning", "Stuck for 10 s", (), ())
NAN = Finding("loss-not-finite", "warning", "The loss is NaN", (), ())


class Page:
    unpack = staticmethod(json.loads)

    def __init__(self):
        self.now = 0
        self.sent = []
        self.outputs = outputs.Outputs(self, {})
        self.reminder = reminder.Reminder(self.outputs)
        self.outputs.add_card({"data": {}}, last=False)
        self.sent.clear()

    def insert(self, parent, *messages):
        self.sent += messages

    def output(self, kind, **content):
        self.outputs.note(kind, json.dumps(content).encode())

    def print(self, text):
        self.output("stream", name="stdout", text=text)

    def follow(self, *findings):
        """The kinds of the messages that this report causes."""
        self.sent.clear()
        self.reminder.follow(Report(findings))
        return [kind for kind, _ in self.sent]


@pytest.fixture
def page(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: made.now, time=lambda: 1e18)
    monkeypatch.setattr(outputs, "time", clock)
    monkeypatch.setattr(reminder, "time", clock)
    made = Page()
    return made


def test_it_comes_once_for_an_alarm_and_is_kept_true(page):
    page.print("line\n" * 5)
    assert page.follow(STUCK) == []
    page.output("display_data", data={"image/png": ""})
    assert page.follow(STUCK) == ["display_data"]
    assert page.follow(NAN, STUCK) == ["update_display_data"]
    page.print("line\n" * 50)
    assert page.follow(NAN, STUCK) == []
    assert page.follow() == ["update_display_data"]
    assert not any(page.sent[0][1]["data"].values())


def test_a_newer_reminder_blanks_the_older(page):
    page.print("line\n" * 50)
    page.follow(STUCK)
    older = page.sent[0][1]["transient"]
    page.print("line\n" * 50)

    assert page.follow(STUCK, NAN) == ["update_display_data", "display_data"]
    (_, blanked), (_, newer) = page.sent
    assert blanked["transient"] == older != newer["transient"]
    assert not any(blanked["data"].values())


def test_it_waits_for_a_bar_to_end_and_else_has_the_whole_bar_below_it(page):
    page.print("line\n" * 50 + "\r10%")
    assert page.follow(NAN) == []
    page.print("\r100%\n")
    assert page.follow(NAN) == ["display_data"]

    page.print("line\n" * 50 + "\r10%")
    page.now += 5
    assert page.follow(NAN, STUCK)[-3:] == ["stream", "display_data", "stream"]
    assert page.sent[-1][1]["text"] == "\r10%"


def test_it_does_not_wipe_a_plot(page):
    page.output("display_data", data={"image/png": ""})
    page.output("clear_output", wait=True)

    assert page.follow(STUCK) == []
