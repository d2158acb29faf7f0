import pytest

from tests.kernels.runner.running import Run


@pytest.fixture
def start_run(tmp_path):
    started = []

    def start(cells, *options):
        started.append(Run(tmp_path, cells, *options))
        return started[-1]

    yield start
    for run in started:
        run.close()
