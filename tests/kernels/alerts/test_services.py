"""What arrives at a service."""

import pytest

from nbguard.alerts.addresses import Address
from nbguard.alerts.message import Message

services = pytest.importorskip("nbguard.alerts.services")
DelayedMessage = pytest.importorskip("nbguard.alerts.ntfy").DelayedMessage


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.mark.parametrize(("form", "escaped"), [("html", "&lt;b&gt;"), ("markdown", r"\_\_getitem\_\_")])
def test_text_stays_text(inbox, form, escaped):
    plugin = services.load(Address(f"{inbox.address}?format={form}"))

    services.send(plugin, Message("failed", "A title", ("<b> in __getitem__",)))

    assert escaped in inbox.next()[1]


def test_a_delayed_message_replaces_the_one_before(ntfy, inbox):
    delayed = DelayedMessage(services.load(Address(f"ntfy://{ntfy.host}/{inbox.secret}")), "name")

    for title in ("first", "訓練.ipynb"):
        delayed.post(Message("silent", title), 600)

    assert [each["title"] for each in ntfy.delayed(inbox.secret)] == ["訓練.ipynb"]


def test_an_ntfy_address_as_people_paste_it():
    assert services.load(Address("https://ntfy.sh/my-topic")).topics == ["my-topic"]
    assert services.load(Address("https://ntfy.sh/")) is None
