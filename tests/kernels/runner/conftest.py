import pytest

from tests.kernels.runner.running import Run


@pytest.fixture
def start_run(tmp_path):
    started = []

    def start(cells, *options, env=None):
        started.append(Run(tmp_path, cells, *options, env=env))
        return started[-1]

    yield start
    for run in started:
        run.close()
