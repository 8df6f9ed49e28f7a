import pytest

from tracefit.analysis.store import open_store


@pytest.fixture
def store(store_path):
    return open_store(store_path)
