"""A plan on Dask with two workers of one core each, beside one worker and beside no Dask.

python -m benchmarks.workers
"""

import json
import sys
import tempfile
from pathlib import Path

from distributed import LocalCluster

from benchmarks.measuring import TRACEFIT, succeeded, time_within
from benchmarks.plan import CASES
from tracefit.flows.prefect_server import temporary_server

_, WORDS = CASES["256-expert"]


def plan(folder: Path, name: str, *more: object, env: tuple[str, ...] = ()):
    """In a store of its own, so that it reuses nothing."""
    usage = succeeded("env", *env, *TRACEFIT, "plan", *WORDS, *more, "--json", "--store", folder / name)
    return usage, [row | {"plan_id": ""} for row in json.loads(usage.out)["candidates"]]


def on_dask(folder: Path, workers: int, api_url: str):
    settings = {"PREFECT_API_URL": api_url, "PREFECT_LOCAL_STORAGE_PATH": str(folder / f"results-{workers}")}
    with LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        env=settings | {"PREFECT_LOGGING_LEVEL": "WARNING"},
    ) as cluster:
        env = tuple(f"{name}={value}" for name, value in settings.items())
        return plan(folder, f"dask-{workers}", "--dask", cluster.scheduler_address, env=env)


def main() -> int:
    with tempfile.TemporaryDirectory() as name, temporary_server() as api_url:
        folder = Path(name)
        (local, answer), (one, on_one), (two, on_two) = (
            plan(folder, "local"),
            *(on_dask(folder, workers, api_url) for workers in (1, 2)),
        )
    assert answer == on_one == on_two
    print(
        f"     two workers take {two.wall_s / local.wall_s:.2f}× the {local.wall_s:.0f} s of two local cores"
    )
    return 0 if time_within("two workers, over one", two, one, 1) else 1


if __name__ == "__main__":
    sys.exit(main())
