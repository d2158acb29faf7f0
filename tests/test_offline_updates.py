"""A card's updates do not pile up while no browser is connected."""

import contextlib
import itertools
import json
import random

import pytest
from jupyter_client.session import Session

from benchmarks.night import connect, execute
from nbguard.model.report import MIME, Finding, Report
from nbguard.notebook.cadence import Cadence
from nbguard.server.offline_buffers import Thinner
from tests.kernel import eventually
from tests.lab import Server

UPDATES = """
import os, time, nbguard
from IPython.display import display
from nbguard.run import current
theirs = display(0, display_id=True)
with nbguard.guard():
    open("started", "w").close()
    while not os.path.exists("closed"):
        time.sleep(0.05)
    for number in range(1, 21):
        current.guard.scene.faults.notify(f"notice {number}")
        current.guard.publish()
        theirs.update(number)
time.sleep(5)  # the buffers are thinned every 2 s
print("the end", flush=True)
open("done", "w").close()
"""


def test_a_long_run_is_updated_less_often_but_news_goes_at_once():
    cadence = Cadence()
    healthy = Report()
    alarmed = Report((Finding("worker-stuck", "warning", "Stuck", (), ()),))

    sent = [now for now in range(0, 7200, 2) if cadence.takes(healthy, now)]

    gaps = [later - earlier for earlier, later in itertools.pairwise(sent)]
    assert set(gaps[:60]) == {2}
    assert 12 <= gaps[-1] == max(gaps) <= 16
    assert cadence.takes(alarmed, sent[-1] + 0.1)
    assert cadence.takes(alarmed, sent[-1] + 5.2)
    assert cadence.takes(Report(state="finished"), sent[-1] + 5.3)


def test_only_our_own_superseded_updates_are_dropped():
    session = Session()

    def message(kind, display, mime, number):
        content = {"data": {mime: f"nbguard {number}"}, "metadata": {}, "transient": {"display_id": display}}
        return "iopub", session.serialize(session.msg(kind, content), ident=b"topic")

    kinds = [
        ("update_display_data", "a", MIME),
        ("update_display_data", "b", MIME),
        ("update_display_data", "theirs", "text/plain"),
        ("display_data", "a", MIME),
    ]
    for seed in range(20):
        chance = random.Random(seed)
        chosen = chance.choices(kinds, k=30)
        messages = [message(*kind, number) for number, kind in enumerate(chosen)]
        thinner = Thinner([("iopub", [b"no message"])])
        for each in messages:
            thinner.buffer.append(each)
            if chance.random() < 0.3:
                thinner.thin()
        thinner.thin()

        kept = [at for at, kind in enumerate(chosen) if kind not in kinds[:2] or kind not in chosen[at + 1 :]]
        assert thinner.buffer[1:] == [messages[at] for at in kept]


@pytest.mark.slow
def test_a_page_that_comes_back_gets_the_last_card_and_all_else(tmp_path):
    with contextlib.closing(Server(tmp_path)) as server:
        kernel = server.request("api/kernels", {"path": ""})[1]["id"]
        with contextlib.closing(connect(server, kernel, "page")) as page:
            execute(page, UPDATES)
            eventually((tmp_path / "notebooks/started").exists, 90)
        eventually(lambda: server.request(f"api/kernels/{kernel}")[1]["connections"] == 0)
        (tmp_path / "notebooks/closed").touch()
        eventually((tmp_path / "notebooks/done").exists, 60)

        contents = []
        with contextlib.closing(connect(server, kernel, "page")) as page:
            while not any("the end" in each.get("text", "") for each in contents):
                contents.append(json.loads(page.recv())["content"])

    shown = [each["data"] for each in contents if "transient" in each]
    assert [data[MIME]["state"] for data in shown if MIME in data] == ["finished"]
    assert [data["text/plain"] for data in shown if MIME not in data] == [str(n) for n in range(1, 21)]
