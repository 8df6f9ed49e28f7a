import pytest

from benchmarks.poisson import tails
from tracefit.analysis.store import open_store
from tracefit.analysis.store.traces import resolve_trace


@pytest.mark.system
@pytest.mark.parametrize("name", ["azure2023_conv.csv", "azure2023_code.csv"])
def test_synthetic_traffic_queues_like_the_real_and_poisson_does_not(shared, name):
    p99_ms = tails(resolve_trace(open_store(), shared / "traces" / name))
    assert p99_ms.synthetic == pytest.approx(p99_ms.real, rel=0.2)
    assert p99_ms.poisson < 0.8 * p99_ms.real
