"""What VS Code and Colab do to a kernel, done by the test."""

import pytest

from tests.kernel import Cell, environment, run_command

CRASH = "import ctypes; ctypes.string_at(0)"


def hidden(kernel, source):
    """As VS Code sends its own requests."""
    return Cell(kernel, source, store_history=False).wait()


@pytest.mark.linux
def test_hidden_requests_do_not_use_up_the_report(start_kernel, tmp_path):
    def vs_code(notebook):
        kernel = start_kernel(load=False, prelude="pass")
        requests = ["%load_ext nbguard", "%nbguard auto", f"__vsc_ipynb_file__ = '/home/{notebook}'", "pass"]
        assert not any(hidden(kernel, source).cards for source in requests)
        return kernel

    assert vs_code("a.ipynb").run(CRASH).status == "died"

    assert not vs_code("b.ipynb").ok("pass").cards
    kernel = vs_code("a.ipynb")
    assert kernel.ok("pass").finding["code"] == "kernel-crashed"
    assert not kernel.ok("pass").cards


@pytest.mark.linux
def test_a_kernel_with_no_name_that_has_changed_its_folder(start_kernel, tmp_path):
    kernel = start_kernel(load=False, prelude="import os; os.mkdir('drive'); os.chdir('drive')")
    kernel.ok("%load_ext nbguard")
    assert kernel.run(CRASH).status == "died"

    assert start_kernel(prelude="pass").loading.finding["code"] == "kernel-crashed"


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"COLAB_RELEASE_TAG": "1"}, "Colab"),
        ({"COLAB_RELEASE_TAG": "1", "KAGGLE_KERNEL_RUN_TYPE": "Interactive"}, "Kaggle"),
        ({"VSCODE_PID": "1"}, "VS Code"),
    ],
)
def test_the_doctor_names_the_front_end(tmp_path, settings, name):
    said = run_command("doctor", env=environment(tmp_path) | settings).stdout

    assert f"front end: {name}: no sidebar" in said
    assert f"Lab extension: not used in {name}" in said
    assert "ipykernel" in said
