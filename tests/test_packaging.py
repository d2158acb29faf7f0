"""The installed package, away from the checkout, catches a lost batch."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.packaging, pytest.mark.slow, pytest.mark.timeout(400)]
ROOT = Path(__file__).parents[1]


def run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(folder):
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT)  # by way of the source archive
    return next(folder.glob("*.whl"))


def git_url(folder):
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run(
        "git", "-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "Test", cwd=folder
    )
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_install_does_the_job(source, tmp_path, start_kernel):
    target = tmp_path / "site-packages"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", target, source(tmp_path / "source"))
    kernel = start_kernel(env={"PYTHONPATH": str(target)})

    cell = kernel.run(
        "%%guarded_train\nlist(DataLoader(Rows(threading.Lock), num_workers=1, collate_fn=list))"
    )

    assert Path(kernel.ok("print(nbguard.__file__, end='')").stdout).is_relative_to(target)
    assert (cell.finding["code"], cell.report["notices"]) == ("batch-lost", [])
    assert "cannot pickle" in cell.stderr
    assert (target / "nbguard/outside/tour.ipynb").exists()
    assert list(target.glob("share/jupyter/labextensions/nbguard/static/remoteEntry.*.js"))
    assert (target / "etc/jupyter/jupyter_server_config.d/nbguard.json").exists()
