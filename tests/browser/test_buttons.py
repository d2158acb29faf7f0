import re

import nbformat
import pytest
from nbconvert import HTMLExporter
from playwright.sync_api import expect

from nbguard.model.report import Finding, Fix, Report
from nbguard.views.bundle import bundle
from nbguard.views.offers import MIME as PANEL
from nbguard.views.offers import offers_for
from tests.browser.test_card import luminance
from tests.cell_changes import CASES
from tests.kernel import eventually

pytestmark = [pytest.mark.browser, pytest.mark.slow]

LOSES = "list(DataLoader(Rows(threading.Lock), batch_size=4, num_workers=2, collate_fn=list));"
CAUGHT = f"try:\n    with nbguard.guard():\n        {LOSES}\nexcept BaseException:\n    pass"
RERUN = "Rerun with num_workers=0"


def button(place, name):
    return place.get_by_role("button", name=name)


def test_the_buttons_from_an_error_to_a_restart(open_tab):
    tab = open_tab(f"%%guarded_train --timeout 77\n{LOSES}", CAUGHT)
    page = tab.page
    output = tab.finish(1)
    card = output.locator(".nbguard")
    panel = output.locator(".nbg-panel")

    tab.finish(2)
    expect(panel).to_contain_text("Worker 1 could not send batch 5")
    expect(panel).to_contain_text("Fix:")
    button(panel, "Show the diagnosis").press("Enter")
    expect(card).to_be_focused()
    button(card, "Copy the report").press("Space")
    expect(card.locator("[aria-live]", has_text="Copied")).to_be_visible()
    assert "`batch-lost`" in page.evaluate("navigator.clipboard.readText()")

    tab.edit(1, f"%%guarded_train --timeout 99\nedited = 1\n{LOSES}")
    button(card, "Insert the fixed cell").press("Enter")
    eventually(lambda: len(tab.sources) == 4)
    assert tab.sources[2] == f"%%guarded_train --timeout 99 --workers 0\nedited = 1\n{LOSES}"

    button(tab.output(3), RERUN).first.click()
    expect(tab.output(3)).to_contain_text("The rerun finished")
    [saved] = tab.save().cells[3].outputs
    for kind in ("text/html", "text/plain"):
        assert "Before the rerun: Worker 1 could not send batch 5" in saved.data[kind]

    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    for _ in ("as it is", "after a reload"):
        for place in (card, panel):
            expect(place.get_by_text("Run the earlier cells first")).to_be_visible()
            expect(button(place, RERUN)).to_have_count(0)
        tab.save(), tab.reload()

    exported, _ = HTMLExporter().from_notebook_node(tab.save())
    page.set_content(re.sub(r"(?s)<script.*?</script>", "", exported))  # they would be fetched from the web
    expect(page.locator(".nbguard").first).to_be_visible()
    expect(page.locator("button:visible")).to_have_count(0)


def test_the_buttons_of_saved_cards_in_a_notebook_that_is_not_trusted(open_tab, server):
    tab = open_tab("pass", first="pass")
    page = tab.page
    fixes = tuple(Fix("Mend it", "code", after, change=change) for change, _, after in CASES)
    report = Report((Finding("kernel-killed", "error", "Killed", (), fixes),), "died")
    notebook = tab.save()
    shown = (bundle(report), {PANEL: offers_for(report).to_json()})
    notebook.cells[1].outputs = [nbformat.v4.new_output("display_data", data) for data in shown]
    nbformat.write(notebook, server.folder / "notebooks" / tab.name)
    tab.open()
    assert not page.evaluate("jupyterapp.shell.currentWidget.content.widgets[1].model.trusted")
    output = tab.output(1)
    inserts = button(output, "Insert the fixed cell")

    # With no output between them, the panel does not repeat the card.
    expect(output.locator(".nbg-panel button").first).to_be_attached()
    expect(output.locator(".nbg-panel")).to_be_hidden()

    for index, (_, before, after) in enumerate(CASES):
        tab.edit(1, before)
        inserts.nth(index).click()
        assert tab.sources[2] == after

    tab.edit(1, "the_line = 'has gone'")
    inserts.last.click()
    expect(output.locator(".nbguard [aria-live]").last).to_contain_text("no longer has this line: keep(x)")
    assert len(tab.sources) == 2 + len(CASES)

    page.mouse.move(0, 0)
    for theme in ("JupyterLab Dark", "JupyterLab Light"):
        tab.set_theme(theme)
        colours = [
            each.evaluate("e => [getComputedStyle(e).color, getComputedStyle(e).backgroundColor]")
            for each in (inserts.first, inserts.last)
        ]
        assert colours[0] != colours[1]
        for pair in colours:
            darker, lighter = sorted(map(luminance, pair))
            assert (lighter + 0.05) / (darker + 0.05) >= 4.5, (theme, pair)
