"""Cases from per-request times: a stored run, a production log, or a folder of an engine's records."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from tracefit.analysis.calibration.cases import Case, Observation
from tracefit.analysis.jobs.requests import ServerDescription
from tracefit.analysis.metrics.definitions import tpot
from tracefit.analysis.store import Store
from tracefit.analysis.store.damage import require_runs
from tracefit.analysis.store.loading import load_workload
from tracefit.analysis.store.runs import server_flags, stored_runs, with_trace
from tracefit.analysis.store.traces import resolve_version
from tracefit.replay.core.errors import InputError
from tracefit.replay.simulator.fleet import Fleet
from tracefit.replay.traces.checks import POSSIBLE
from tracefit.replay.traces.trace import Trace
from tracefit.replay.workload.options import Load, Selection
from tracefit.replay.workload.rebuilt import logged_fleet, scrape_interval_s
from tracefit.replay.workload.select import verbatim
from tracefit.replay.workload.workload import Workload

MOST_REQUESTS = 20_000  # of one source; a fit simulates them a hundred times
_FOLDS, _GROUPS, _SMALLEST_GROUP = 3, 3, 5


def _fleet(
    described: ServerDescription, name: str, model: str | None, gpu: str | None, flags: Mapping[str, Any]
) -> Fleet:
    """What served a source. The user's description overrides what the source records."""
    for what, known in (
        ("model", model or described.model or described.serve),
        ("GPU", gpu or described.gpu),
    ):
        if not known:
            raise InputError(f"{name} does not say which {what} served it. Name it with --{what.lower()}.")
    fleet = described.fleet(model, gpu, {"max_model_len": "auto", **flags})
    if fleet.replica.fixed_step_time:
        raise InputError("Calibration fits the GPU model, which --step-ms replaces. Drop that flag.")
    return fleet


def observations(requests: pl.DataFrame, name: str, *, rebuilt: bool = False) -> list[Observation]:
    """Mean latencies of groups of requests: thirds of the time, each split by prompt length.

    Metrics give only the mean TTFT and end-to-end time of a stretch, so `rebuilt` thirds are split by time.
    """
    ttft, e2e = pl.col("logged_ttft_ms"), pl.col("logged_e2e_ms")
    latencies = (
        requests.with_row_index("row")
        .filter(~pl.col("lead_in"))
        .select(
            "row",
            "prompt_tokens",
            ttft=ttft,
            tpot=pl.when(not rebuilt).then(tpot(ttft, e2e, pl.col("output_tokens"))),
            e2e=pl.when(ttft.is_null() | rebuilt).then(e2e),
        )
    )
    timed = latencies.filter(pl.any_horizontal(pl.col("ttft", "e2e") > 0))
    folds = max(1, min(_FOLDS, timed.height // _SMALLEST_GROUP))
    found = []
    for fold, positions in enumerate(np.array_split(np.arange(timed.height), folds)):
        part = timed[positions].sort("row" if rebuilt else "prompt_tokens", maintain_order=True)
        for group in np.array_split(
            np.arange(part.height), max(1, min(_GROUPS, part.height // _SMALLEST_GROUP))
        ):
            for metric in ("ttft", "tpot", "e2e"):
                known = part[group].filter(pl.col(metric) > 0, pl.col(metric).is_finite())
                if known.height:
                    rows, mean_ms = known["row"].cast(pl.Int64).to_numpy(), known[metric].to_numpy().mean()
                    found.append(Observation(metric, rows, float(mean_ms), f"third {fold + 1}"))
    if not found:
        raise InputError(
            f"{name} has no latencies to calibrate on. A log needs a TTFT or a duration for its requests: "
            "see --map in `tracefit ingest --help`."
        )
    return found


def _case(name: str, fleet: Fleet, workload: Workload, load: Load, kv_tokens: int | None = None) -> Case:
    config = fleet.with_cache(kv_tokens).replica.scheduler
    workload = replace(workload, requests=workload.requests.head(MOST_REQUESTS))
    workload = workload.prepare(load, min(config.max_model_len, config.longest_request))
    observed = observations(workload.requests, name, rebuilt=bool(scrape_interval_s(workload)))
    return Case(name, fleet, workload, load, observed, kv_tokens)


def cases_of(store: Store, source: str, described: ServerDescription, selection: Selection) -> list[Case]:
    """`source` is a run id, an experiment, a folder of records, a stored trace or a log file."""
    if Path(source, "meta.json").is_file():
        return [folder_case(Path(source), described)]
    runs = stored_runs(store, "run_id = ? OR (experiment = ? AND status = 'complete')", [source, source])
    if runs.height:
        return [run_case(store, run, described) for run in runs.iter_rows(named=True)]
    if selection.grows:
        raise InputError("Logged latencies belong to the logged traffic. Drop --growth.")
    try:
        trace = resolve_version(store, source)
    except InputError as error:
        raise InputError(f"{source} is no stored run or experiment, and as a trace: {error}") from None
    fleet = _fleet(described, source, None, None, {})
    return [log_case(load_workload(store, *trace, selection, served=fleet.replica.log_names), fleet)]


def log_case(workload: Workload, fleet: Fleet) -> Case:
    """A production log with its own latencies, on the fleet that served it."""
    possible = workload.accepted.requests.with_columns(
        pl.sql_expr(sql).alias(name) for name, sql in POSSIBLE.items()
    )
    workload = replace(workload, requests=possible.head(MOST_REQUESTS))
    if (logged := logged_fleet(workload)) and not logged.is_steady:
        raise InputError(
            f"The number of replicas changes within {workload.trace}, so no one fleet served it. Choose a "
            "steady period with --since and --until, or --window busiest:10m."
        )
    if logged and not fleet.options.replicas:
        fleet = fleet.with_flags(replicas=logged.replicas)
    return _case(workload.trace, fleet, workload, Load(too_long="skip"), logged.kv_tokens if logged else None)


def run_case(store: Store, run: Mapping[str, Any], described: ServerDescription) -> Case:
    """A stored run, with the config and the cache size that were read back from its server."""
    name = f"Run {run['run_id']}"
    if run["status"] != "complete" or run["engine"] != "vllm":
        raise InputError(f"{name} is a {run['status']} run of {run['engine']}. Use a complete run of vLLM.")
    try:
        fleet = _fleet(described, name, run["model"], run["gpu"], server_flags(run))
    except InputError as error:
        raise InputError(f"{name} cannot be calibrated on. {error}") from None
    # A cache that was fixed by hand says nothing of the GPU's memory.
    fixed = fleet.replica.flags.num_gpu_blocks_override or fleet.replica.flags.kv_cache_memory_bytes
    kv_tokens = None if fixed else run["kv_tokens"]

    require_runs(store, [run["run_id"]])
    rows = store.query(
        """SELECT request_id, prompt_tokens, output_tokens, cached_tokens, sent_us / 1e6 AS arrival_s,
                  CASE WHEN status = 'ok' THEN (first_us - sent_us) / 1e3 END AS logged_ttft_ms,
                  CASE WHEN status = 'ok' THEN (last_us - sent_us) / 1e3 END AS logged_e2e_ms
           FROM parts.requests WHERE run_id = ? AND output_tokens > 0 ORDER BY sent_us, request_id""",
        [run["run_id"]],
    )
    if run["lead_in_requests"]:  # they have no rows, so the requests that met them are not judged
        met_them = pl.col("arrival_s") < pl.col("logged_e2e_ms").quantile(0.9) / 1000
        rows = rows.with_columns(pl.when(~met_them).then(pl.col("logged_ttft_ms", "logged_e2e_ms")))
    hash_block_size = None
    if run["cache"] != "disabled":
        rows, hash_block_size = with_trace(store, run, rows, "hash_ids")
    workload = verbatim(Trace.from_frame(name, rows, hash_block_size))
    load = Load(concurrency=run["concurrency"], too_long="skip")
    return replace(_case(name, fleet, workload, load, kv_tokens), source=run["source"], run_id=run["run_id"])


def read_requests(folder: Path) -> pl.DataFrame:
    """requests.jsonl of a folder of records, in the columns of a trace. Times may be missing."""
    stamps = dict.fromkeys(("queued_ts", "first_token_ts", "last_token_ts"), pl.Float64)
    schema = {"input_toks": pl.Int32, "output_toks": pl.Int32, **stamps}
    try:
        rows = pl.read_ndjson((folder / "requests.jsonl").read_bytes(), schema=schema)
    except (OSError, pl.exceptions.PolarsError) as error:
        raise InputError(f"Cannot read requests.jsonl in {folder}: {error}") from None
    usable = (pl.min_horizontal(pl.col("input_toks", "output_toks").fill_null(0)) > 0) & pl.col(
        "queued_ts"
    ).is_finite()
    if rows.is_empty() or rows.filter(usable).height < rows.height:
        raise InputError(
            f"Every line of {folder}/requests.jsonl needs input_toks, output_toks and queued_ts."
        )
    return rows.select(
        arrival_s="queued_ts",
        prompt_tokens="input_toks",
        output_tokens="output_toks",
        logged_ttft_ms=(pl.col("first_token_ts") - pl.col("queued_ts")) * 1000,
        logged_e2e_ms=(pl.col("last_token_ts") - pl.col("queued_ts")) * 1000,
    )


def folder_case(folder: Path, described: ServerDescription) -> Case:
    """meta.json and requests.jsonl, as LLMServingSim's benchmark writes them from inside the engine."""
    try:
        meta = json.loads((folder / "meta.json").read_bytes())
        flags = {**meta["engine_kwargs"], "vllm_version": meta.get("vllm_version")}
        model, cache = flags.pop("model", None) or meta.get("model"), meta.get("kv_cache") or {}
        gpu = (meta.get("hardware") or {}).get("device_name") or folder.resolve().name.partition("_")[0]
        kv_tokens = int(cache.get("num_kv_tokens") or 0) or None
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise InputError(
            f"Cannot read {folder}/meta.json ({error!r}). It needs model and engine_kwargs."
        ) from None
    fleet = _fleet(
        described, str(folder), str(model or ""), str(gpu), {k: v for k, v in flags.items() if v is not None}
    )
    workload = verbatim(Trace.from_frame(folder.name, read_requests(folder)), prefix_reuse=0)
    return replace(_case(folder.name, fleet, workload, Load(), kv_tokens), front_end=False)
