import re

import nbformat
import pytest
from playwright.sync_api import expect

from tests.kernel import eventually

pytestmark = [pytest.mark.browser, pytest.mark.slow]

LOST_BATCH = """
%%guarded_train
model = nn.Linear(2, 2)
loader = DataLoader(Rows(threading.Lock), batch_size=4, num_workers=2, collate_fn=list)
print("got", sum(len(batch) for batch in loader), "samples")
"""


@pytest.mark.long
def test_rerun_runs_the_cell_as_it_is_now_even_after_a_reload(open_tab):
    tab = open_tab(LOST_BATCH)
    output = tab.run(1)
    expect(output).to_contain_text("Worker 1 could not send batch 5")
    expect(output).to_contain_text("repeats the training steps")
    output.get_by_role("button", name="Copy the report").last.click()
    eventually(lambda: "`batch-lost`" in tab.page.evaluate("navigator.clipboard.readText()"))
    tab.edit(1, LOST_BATCH.strip().replace('"samples"', 'input("Of what? ")'))
    tab.save(), tab.reload()

    output.get_by_role("button", name="Rerun with num_workers=0").last.click()
    output.locator(".jp-Stdin-input").fill("rows"), tab.page.keyboard.press("Enter")

    expect(output).to_contain_text("got 64 rows")
    expect(output).to_contain_text("The rerun finished.")
    expect(output).to_contain_text("Before the rerun: Worker 1 could not send batch 5")


def luminance(colour):
    """As WCAG defines it."""
    parts = [int(part) / 255 for part in re.findall(r"\d+", colour)[:3]]
    linear = [part / 12.92 if part <= 0.04045 else ((part + 0.055) / 1.055) ** 2.4 for part in parts]
    return sum(weight * part for weight, part in zip((0.2126, 0.7152, 0.0722), linear, strict=True))


def test_the_buttons_of_a_notebook_that_is_not_trusted(open_tab, server):
    tab = open_tab(LOST_BATCH)
    output = tab.finish(1)
    notebook = tab.save()
    notebook.cells[0].source += "\n# changed outside Jupyter, so the signature no longer fits"
    nbformat.write(notebook, server.folder / "notebooks" / tab.name)
    tab.open()
    assert not tab.page.evaluate("jupyterapp.shell.currentWidget.content.widgets[1].model.trusted")

    output.get_by_role("button", name="Insert the fixed cell").last.click()

    eventually(lambda: len(tab.sources) == 3)
    expect(tab.page.locator(".jp-Dialog")).to_have_count(0)
    output.get_by_role("button", name="Rerun with num_workers=0").last.click()
    tab.page.locator(".jp-Dialog").get_by_role("button", name="Run").click()
    expect(output).to_contain_text("got 64 samples")


def test_buttons_insert_cells_that_work(open_tab, server):
    tab = open_tab(LOST_BATCH)
    tab.run(1).get_by_role("button", name="Insert the fixed cell").last.click()
    tab.page.wait_for_function("jupyterapp.shell.currentWidget.content.widgets[2]?.model.sharedModel.source")
    assert tab.sources[2] == LOST_BATCH.strip().replace("guarded_train", "guarded_train --workers 0")
    expect(tab.run(2)).to_contain_text("got 64 samples")

    tab.output(1).get_by_role("button", name="Insert a cell that saves the model").last.click()
    tab.page.wait_for_function("jupyterapp.shell.currentWidget.content.widgets[3]")
    assert tab.sources[2] == "%nbguard save"


def test_stop_works_while_the_cell_is_busy(open_tab):
    output = open_tab(LOST_BATCH.replace("guarded_train", "guarded_train --observe")).run(1)

    output.get_by_role("button", name="Stop the cell").click()

    expect(output).to_contain_text("KeyboardInterrupt")
    expect(output).to_contain_text("the cell was interrupted at")


def test_a_cell_that_clears_its_output_keeps_its_own(open_tab):
    output = open_tab("""
        %%guarded_train
        from IPython.display import clear_output, display
        for batch in DataLoader(Rows(size=3)):
            clear_output(wait=True)
            display(f"plot {int(batch)}")
            time.sleep(1.2)
        print("over")
    """).run(1)

    expect(output).to_contain_text("over")
    expect(output.page.locator(".jp-InputPrompt").last).not_to_contain_text("*")
    expect(output).to_contain_text("plot 2")
