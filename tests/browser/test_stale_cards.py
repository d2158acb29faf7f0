"""A card says what is true now, whatever became of its kernel, its page or its server."""

import json
import re
from pathlib import Path

import nbformat
import psutil
import pytest
from playwright.sync_api import expect

from tests.kernel import eventually
from tests.lab import Server

pytestmark = [pytest.mark.browser, pytest.mark.linux, pytest.mark.slow, pytest.mark.sampled]

SAMPLES, PANEL = Path(__file__).parents[1] / "samples", "application/vnd.nbguard.panel+json"
LOAD = "%load_ext nbguard\nimport ctypes, os, time"
WAITS = "%%guarded_train\nwhile not os.path.exists('{}'):\n    time.sleep(0.1)"
CRASH = "%%guarded_train\nctypes.string_at(0)"


def test_after_a_reload_with_cells_queued_and_after_a_restart(open_tab, server):
    tab = open_tab(WAITS.format("go"), WAITS.format("never"), WAITS.format("never"), first=LOAD)
    first, _ = tab.run(1), tab.run(2)
    expect(first).to_contain_text("nbguard: running")

    tab.save(), tab.reload()
    (server.folder / "notebooks/go").touch()

    expect(first).to_contain_text("the cell finished at")
    sidebar = tab.open_sidebar()
    sidebar.get_by_role("button", name="Stop the cell").click()
    expect(sidebar.get_by_role("status")).to_contain_text("Idle")
    last = tab.run(3)
    expect(last).to_contain_text("nbguard: running")

    tab.page.evaluate("void jupyterapp.shell.currentWidget.sessionContext.restartKernel()")

    expect(last).to_contain_text(re.compile("the cell (has ended|was interrupted)"))
    expect(last).not_to_contain_text("running")


def test_after_a_kill_of_the_kernel_and_its_server(open_tab, tmp_path):
    server = Server(tmp_path)
    try:
        tab = open_tab(WAITS.format("never"), first=LOAD, server=server)
        output = tab.run(1)
        expect(output).to_contain_text("nbguard: running")
        tab.save()
        (kernel,) = server.request("nbguard/kernels")[1]["kernels"]
        server.process.kill(), server.process.wait(), psutil.Process(kernel["pid"]).kill()

        expect(tab.open_sidebar()).to_contain_text("The server does not answer")
        tab.server = server = server.successor()
        tab.open()

        expect(output).to_contain_text("the kernel died at")
    finally:
        server.close()


@pytest.mark.parametrize("minor", [5, 4], ids=["with ids", "nbformat 4.4"])
def test_a_crash_report_stays_until_its_cell_is_mended(open_tab, minor):
    tab = open_tab(CRASH, first=LOAD, minor=minor)
    tab.save()
    output = tab.run(1)
    expect(output).to_contain_text("The kernel crashed with SIGSEGV")

    tab.reload()  # with the report unsaved

    expect(output).to_contain_text("The kernel crashed with SIGSEGV")
    sidebar = tab.open_sidebar()
    expect(sidebar.get_by_role("status")).to_contain_text("Died")
    sidebar.get_by_role("button", name="Go to the cell").click()
    tab.page.wait_for_function("jupyterapp.shell.currentWidget.content.activeCellIndex === 1")

    tab.edit(1, "print('mended')"), tab.finish(1), tab.save()

    expect(sidebar.get_by_role("status")).to_contain_text("Not guarded")
    expect(sidebar.get_by_role("button", name="Why is this stuck?")).to_be_visible()
    tab.open()
    expect(tab.open_sidebar().get_by_role("status")).to_contain_text("Not guarded")
    assert [each.output_type for each in tab.save().cells[1].outputs] == ["stream"]


def test_saved_panels_open_with_their_widgets_gone(open_tab, server):
    tab = open_tab("pass", "pass", first="pass")
    notebook = tab.save()
    data = {
        "text/plain": "nbguard: run %nbguard report for a copy of this report to paste in a forum.",
        "application/vnd.jupyter.widget-view+json": {
            "model_id": "a1",
            "version_major": 2,
            "version_minor": 0,
        },
    }
    offers = json.loads((SAMPLES / "panel-schema-1.json").read_bytes())
    notebook.cells[2].outputs = [nbformat.v4.new_output("display_data", data | {PANEL: offers})]
    nbformat.write(notebook, server.folder / "notebooks" / tab.name)

    tab.open()

    expect(tab.output(2).locator("textarea")).to_have_value(offers["markdown"])
    tab.output(2).get_by_role("button", name="Free GPU memory").click()
    tab.page.locator(".jp-Dialog").get_by_role("button", name="Run").click()
    expect(tab.output(2).locator("[aria-live]")).not_to_be_empty()
    tab.output(2).get_by_role("button", name="saves the model").click()
    assert eventually(lambda: tab.sources[3:]) == ["%nbguard save"]
