import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _no_diagnosis_fails(caplog):
    """A diagnosis that raises is only logged, which would pass for a healthy lookalike's silence."""
    yield
    assert [record.getMessage() for record in caplog.get_records("call") if record.name == "nbguard"] == []
