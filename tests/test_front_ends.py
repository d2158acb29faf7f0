"""Front ends that are no browser."""

import subprocess
import sys

import nbformat
import pytest
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from nbconvert import HTMLExporter

from tests.kernel import PRELUDE, environment

LOST = "%%guarded_train\nlist(DataLoader(Rows(threading.Lock), num_workers=1, collate_fn=list))"


def notebook():
    cells = [nbformat.v4.new_code_cell(source) for source in (f"%load_ext nbguard\n{PRELUDE}", LOST)]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})


def assert_exports_its_report(saved):
    page = HTMLExporter().from_notebook_node(saved)[0]
    assert "Worker 0 could not send batch 21, so this loop would wait for ever</span>" in page
    assert "Stop the cell" not in page


def test_nbclient_fails_and_keeps_the_report(tmp_path):
    run = notebook()

    with pytest.raises(CellExecutionError, match="TrainingStopped"):
        NotebookClient(run, timeout=120).execute(cwd=str(tmp_path), env=environment(tmp_path))

    assert_exports_its_report(run)
    assert "Rerun with" not in HTMLExporter().from_notebook_node(run)[0]


@pytest.mark.frameworks
def test_papermill_fails_and_keeps_the_report(tmp_path):
    pytest.importorskip("papermill")
    nbformat.write(notebook(), tmp_path / "in.ipynb")
    command = [sys.executable, "-m", "papermill", "in.ipynb", "out.ipynb"]

    assert subprocess.run(command, cwd=tmp_path, env=environment(tmp_path), capture_output=True).returncode
    assert_exports_its_report(nbformat.read(tmp_path / "out.ipynb", 4))


@pytest.mark.linux
def test_terminal_ipython(tmp_path):
    script = f"for cell in {[c.source for c in notebook().cells]!r}: get_ipython().run_cell(cell)"
    command = [sys.executable, "-m", "IPython", "--colors=nocolor", "-c", script]

    done = subprocess.run(command, cwd=tmp_path, env=environment(tmp_path), capture_output=True, text=True)

    assert "ERROR [batch-lost] Worker 0 could not send batch 21" in done.stderr
    assert "<div" not in done.stderr + done.stdout
