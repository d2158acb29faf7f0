import pytest

from tests.kernels.checkpoint.generated.fork_server import ForkServer
from tests.kernels.checkpoint.notebook import Notebook


@pytest.fixture(scope="module")
def servers():
    """Two, so that a resumed run has other addresses and string hashes, as a new kernel does."""
    pair = ForkServer(hash_seed=1), ForkServer(hash_seed=2)
    yield pair
    for server in pair:
        server.close()


@pytest.fixture
def notebook(servers, tmp_path):
    return Notebook(servers, tmp_path)
