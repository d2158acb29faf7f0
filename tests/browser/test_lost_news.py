"""News of a death, a freeze or a silent server is never lost, hidden or out of date."""

import re
import signal

import nbformat
import psutil
import pytest
from playwright.sync_api import expect

from tests.kernel import MIME, eventually
from tests.lab import NO_TORCH

pytestmark = [pytest.mark.browser, pytest.mark.linux, pytest.mark.slow]

AT_A_TIME = r" \d+:\d\d"
CRASHES_WHEN_TOLD = """
%%guarded_train
while not os.path.exists("crash"): time.sleep(0.05)
os.remove("crash"), ctypes.string_at(0)
""".strip()
# A read that keeps the GIL freezes the kernel, until something is written to the pipe.
FREEZES_AFTER_A_LOG = """
%%guarded_train
from IPython.display import display
time.sleep(1.5)
print("a line of the log\\n" * 60, flush=True)
display({"text/html": "<p class='nbguard-brief'>stale</p>"}, raw=True, metadata={"nbguard": "reminder"})
later = display("before", display_id=True)
os.mkfifo("thaw")
pipe = os.open("thaw", os.O_RDWR)
time.sleep(0.5)
ctypes.PyDLL(None).read(pipe, ctypes.create_string_buffer(1), 1)
os.remove("thaw"), later.update("after");
"""
CRASHES_AFTER_A_LOG = FREEZES_AFTER_A_LOG.partition("later =")[0] + "time.sleep(1), ctypes.string_at(0)"


def kinds(tab, index):
    """Each saved output: a card's state, "log", or its text."""
    found = []
    for output in tab.save().cells[index].outputs:
        data = output.get("data", {"text/plain": "log"})
        found.append(data[MIME]["state"] if MIME in data else data.get("text/plain"))
    return found


def test_a_death_outlives_an_edit_that_was_never_saved_and_a_deleted_cell(open_tab, server):
    tab = open_tab("print('as first written')", first=NO_TORCH)
    tab.finish(1), tab.save()
    tab.edit(1, CRASHES_WHEN_TOLD)
    expect(tab.run(1)).to_contain_text("running")
    tab.page.goto("about:blank")
    (server.folder / "notebooks/crash").touch()
    eventually(lambda: server.request("nbguard/kernels")[1]["kernels"][0]["death"])

    tab.open()

    sidebar = tab.open_sidebar()
    assert tab.sources[1] == "print('as first written')"
    for place in (tab.output(1), sidebar):
        expect(place).to_contain_text("The kernel crashed with SIGSEGV")
        expect(place).to_contain_text("cell has changed")
    expect(sidebar).to_contain_text(re.compile(f"The kernel died at{AT_A_TIME}"))
    expect(tab.page.locator(".nbg-status")).to_have_text(re.compile(f"^. Kernel died at{AT_A_TIME}"))

    notebook = tab.save()
    del notebook.cells[1]
    nbformat.write(notebook, server.folder / "notebooks" / tab.name)
    tab.open(), tab.run(0)

    sidebar = tab.open_sidebar()
    expect(sidebar.get_by_role("status")).to_contain_text("Not guarded")
    expect(sidebar).to_contain_text("cannot be found in the notebook")
    expect(sidebar.get_by_role("heading", name="The kernel crashed with SIGSEGV")).to_be_visible()
    sidebar.get_by_role("button", name="Dismiss").click()
    expect(sidebar).not_to_contain_text("SIGSEGV")


def test_a_freeze_and_a_death_are_told_at_the_end_of_a_long_log(open_tab, server):
    tab = open_tab(FREEZES_AFTER_A_LOG, CRASHES_AFTER_A_LOG, first=NO_TORCH)
    output, sidebar = tab.run(1), tab.open_sidebar()

    last = output.locator(".jp-OutputArea-child").last
    expect(last).to_contain_text("The kernel has been frozen for")
    expect(output.locator(".nbguard-brief")).to_have_count(0)
    for place in (last, sidebar):
        earlier = re.search(r"frozen for [\d.]+ \w+", place.inner_text())[0]
        expect(place).not_to_contain_text(earlier)
        expect(place).to_contain_text("frozen for")

    (server.folder / "notebooks/thaw").write_text("x")

    eventually(lambda: kinds(tab, 1) == ["finished", "log", "", "'after'", ""])

    expect(tab.run(2).locator(".jp-OutputArea-child").last).to_contain_text("The kernel crashed")
    assert kinds(tab, 2) == ["log", "died"]


def test_a_server_that_is_stopped_is_soon_said_not_to_answer(open_tab, server):
    tab = open_tab("%%guarded_train\nwhile True: time.sleep(0.1)", first=NO_TORCH)
    tab.run(1)
    verdict, status_bar = tab.open_sidebar().get_by_role("status"), tab.page.locator(".nbg-status")
    expect(verdict).to_contain_text("Training")
    process = psutil.Process(server.process.pid)

    process.send_signal(signal.SIGSTOP)
    try:
        expect(verdict).to_contain_text("No answer", timeout=45_000)  # a request gives up after 60 s
        expect(tab.page.locator("#nbguard-sidebar")).to_contain_text(re.compile(r"reading is \d+ s old"))
        expect(status_bar).to_contain_text(re.compile(r"No answer from the server for \d+ s"))
        expect(status_bar).not_to_have_text(status_bar.text_content())
        expect(tab.page.locator("[data-tone=good]")).to_have_count(0)
    finally:
        process.send_signal(signal.SIGCONT)

    expect(verdict).to_contain_text("Training")
