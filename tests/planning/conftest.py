import numpy as np
import pytest


@pytest.fixture
def busy_log(trace_file):
    """Two minutes at 12 requests a second: a few replicas' worth of Llama 8B on an L40S."""
    rng = np.random.default_rng(3)
    columns = (
        rng.exponential(1 / 12, 1440).cumsum().round(3),
        rng.integers(200, 3000, 1440),
        rng.integers(20, 200, 1440),
    )
    return trace_file(list(zip(*(column.tolist() for column in columns), strict=True)), "busy")


@pytest.fixture
def prices(tmp_path):
    (tmp_path / "prices.toml").write_text("[L40S]\nprice_per_hour = 1\n[H100]\nprice_per_hour = 3.5\n")
    return tmp_path / "prices.toml"


@pytest.fixture
def steady(trace_file):
    """3.5 requests a second, for 200 s."""
    return trace_file([(i / 3.5, 100, 10) for i in range(700)], "steady")
