"""The tour runs, and each broken cell gets the diagnosis that its metadata promises."""

import copy
import re
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from nbclient.exceptions import DeadKernelError

from tests.kernel import MIME, environment

TOUR = Path(__file__).parents[1] / "nbguard/outside/tour.ipynb"


def test_the_tour_says_what_to_install():
    cells = nbformat.read(TOUR, 4).cells
    code = "\n".join(cell.source for cell in cells if cell.cell_type == "code")

    imported = set(re.findall(r"^(?:from|import) (\w+)", code, re.MULTILINE))

    assert imported - sys.stdlib_module_names - {"torch", "tour_data"} == {"sklearn"}  # it writes that one
    assert "%pip install scikit-learn" in cells[0].source


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_the_tour(tmp_path):
    notebook = nbformat.read(TOUR, 4)

    with pytest.raises(DeadKernelError):
        NotebookClient(notebook, timeout=120).execute(cwd=str(tmp_path), env=environment(tmp_path))
    *before, fatal = (cell for cell in notebook.cells if cell.cell_type == "code")
    again = nbformat.v4.new_notebook(cells=copy.deepcopy([*before[:3], fatal]), metadata=notebook.metadata)
    NotebookClient(again, timeout=120).execute(cwd=str(tmp_path), env=environment(tmp_path))

    assert "with --resume" in str(again.cells[0].outputs)
    assert "Resumed from the checkpoint" in str(again.cells[-1].outputs)

    resumed = "".join(output.get("text", "") for output in again.cells[-1].outputs)
    assert re.findall(r"epoch (\d)", resumed)[-3:] == ["3", "4", "5"]

    cards = 0
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        reports = [output.data[MIME] for output in cell.outputs if MIME in output.get("data", {})]
        findings = [finding for report in reports for finding in report["findings"]]
        cards += len(reports)
        if expected := cell.metadata.get("nbguard", {}).get("expect"):
            assert findings[0]["code"] == expected
            assert expected != "worker-stuck" or len(findings) == 1, "one hang makes no loader slow"
        else:
            assert all(finding["severity"] == "note" for finding in findings)
    printed = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", ()))
    *_, last_accuracy = re.findall(r"([\d.]+)% of the training set", printed)
    assert float(last_accuracy) > 70, "no step may spoil the model"
    assert cards == 1 + sum(cell.source.startswith("%%guarded_train") for cell in notebook.cells)
