"""The runs in ../shared/gpu/open_loop as cases, each in the layout in which it was measured."""

import csv
import json
from pathlib import Path

import numpy as np
import polars as pl

from tracefit.analysis.calibration.cases import Case, Observation
from tracefit.analysis.calibration.points import PointCase
from tracefit.replay.simulator.fleet import Deployment
from tracefit.replay.traces.trace import Trace
from tracefit.replay.workload.options import Load
from tracefit.replay.workload.workload import Workload

FEWEST_REQUESTS = 1000  # a shorter run is repeated with other draws, so that no one draw decides its score
PAUSE_S = 3600  # between those repeats
HASHED_TOKENS = 64
# Each figure that is scored, with the columns that may hold it. A pool that only decodes has an ITL like its
# TPOT, and only such pools have nothing else.
FIGURES = {
    ("ttft", None): ("ttft_mean",),
    ("ttft", 99): ("ttft_p99",),
    ("tpot", None): ("tpot_mean",),
    ("tpot", 50): ("tpot_p50", "itl_p50"),
    ("e2e", None): ("e2e_mean",),
}


def open_loop_points(folder: Path) -> list[PointCase]:
    points = []
    for file in sorted(folder.glob("*.csv")):
        with file.open(newline="") as lines:
            rows = [{name: cell for name, cell in row.items() if cell} for row in csv.DictReader(lines)]
        for row in _as_measured(rows):
            model = row["model"].removesuffix("_config.json")
            about = {"group": file.stem, "model_key": model, "config_quality": "full", "open_loop": "yes"}
            case = _case(row, folder)
            if (
                "to_s" in row and points and (last := points[-1].case).fleet == case.fleet
            ):  # one run's next stage
                last.observed.extend(case.observed)
            else:
                points.append(PointCase(row | about, case))
    return points


def _as_measured(rows: list[dict]) -> list[dict]:
    """The files also have rows that stand in for a layout or diagnose one. Here the layout itself is run."""
    by_name, kept = {row["case"]: row for row in rows}, []
    for name, row in by_name.items():
        flags = json.loads(row["flags"])
        if "random_of" in row or "-sticky" in name or name.endswith(("-overridden", "pool-8xTP1")):
            continue
        if name.endswith("-round-robin"):  # these ran behind a plain Kubernetes Service
            flags["routing"] = "random"
        if name == "pd-decode-pool-2xTP4":
            row, flags["prefill_pool"] = by_name["pd-prefill-pool-8xTP1"] | row, "H200 -tp 1"
        kept.append(row | {"flags": flags})
    return kept


def _case(row: dict, folder: Path) -> Case:
    model = str(folder.parent / "configs" / row["model"]) if row["model"].endswith(".json") else row["model"]
    flags = {"max_model_len": "auto"} | row["flags"]
    fleet = Deployment.from_flags(model, row["gpu"], flags, check=False)
    requests, hashed_tokens = _with_prefixes(_requests(row, folder), row)
    workload = Workload(
        row["case"],
        "open loop",
        Trace.from_frame("", requests).requests.with_columns(lead_in=False),
        hashed_tokens,
    )
    counted = requests["arrival_s"].is_between(float(row.get("from_s", 0)), float(row.get("to_s", "inf")))
    found = {
        figure: float(row[column])
        for figure, columns in FIGURES.items()
        for column in reversed(columns)
        if column in row
    }
    if ("tpot", None) in found:
        found.pop(("tpot", 50), None)
    if any(metric == "tpot" for metric, _ in found):
        found.pop(("e2e", None), None)
    if row.get("stage") == "0":  # a cold server's first requests have a TTFT that no steady state explains
        del found["ttft", 99]
    streamed = counted & (requests["output_tokens"] > 1)
    observed = [
        Observation(
            metric, np.flatnonzero(streamed if metric == "tpot" else counted), ms, row["case"], percentile
        )
        for (metric, percentile), ms in found.items()
    ]
    concurrency = int(float(row.get("concurrency", 0))) or None
    return Case(row["case"], fleet, workload, Load(concurrency=concurrency), observed)


def _requests(row: dict, folder: Path) -> pl.DataFrame:
    lengths = {name: int(row[name]) for name in ("prompt_tokens", "output_tokens") if name in row}
    if "trace" in row:
        logged = pl.read_csv(folder / "traces" / row["trace"])
        return logged.with_columns(arrival_s=pl.col("gap_ms").cum_sum() / 1000, **lengths)
    count = int(float(row["requests"]))
    if "rate" not in row:
        return pl.DataFrame({"arrival_s": np.zeros(count)}).with_columns(**lengths)
    shape, repeats = float(row.get("burstiness", 1)), -(-FEWEST_REQUESTS // count)
    gaps = np.random.default_rng(0).gamma(shape, 1, (repeats, count))
    # Each repeat has exactly the stated rate.
    arrivals = gaps.cumsum(axis=1) / gaps.mean(axis=1, keepdims=True) / float(row["rate"])
    arrivals += PAUSE_S * np.arange(repeats)[:, None]
    return pl.DataFrame({"arrival_s": arrivals.ravel() - arrivals[0, 0]}).with_columns(**lengths)


def _with_prefixes(requests: pl.DataFrame, row: dict) -> tuple[pl.DataFrame, int | None]:
    """The requests with their prefix hashes, and the tokens that each hash stands for."""
    number = pl.int_range(pl.len())
    if "distinct_prompts" in row:
        hashes = pl.concat_list(number % int(float(row["distinct_prompts"])))
        return requests.with_columns(hash_ids=hashes), requests["prompt_tokens"].max()
    if "shared_tokens" in row:
        return requests.with_columns(hash_ids=pl.concat_list("session")), int(float(row["shared_tokens"]))
    if "session" not in requests.columns:
        return requests, None
    latest, hashes, fresh = {}, [], 0
    for session, prompt, shared in requests.select("session", "prompt_tokens", "shared_tokens").iter_rows():
        kept = latest.get(session, [])[: shared // HASHED_TOKENS]
        new = -(-prompt // HASHED_TOKENS) - len(kept)
        latest[session], fresh = [*kept, *range(fresh, fresh + new)], fresh + new
        hashes.append(latest[session])
    return requests.with_columns(hash_ids=pl.Series(hashes)), HASHED_TOKENS
