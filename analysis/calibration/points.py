"""Summary points: a CSV with one measured operating point a row."""

import difflib
import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import polars as pl
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError

from tracefit.analysis.calibration.cases import METRICS, Case, Observation
from tracefit.analysis.calibration.records import MOST_REQUESTS, read_requests
from tracefit.replay.core.errors import InputError
from tracefit.replay.core.options import explain
from tracefit.replay.core.sheet import Line, read_sheet
from tracefit.replay.core.text import MIB, read_text
from tracefit.replay.deployment.flags import table
from tracefit.replay.deployment.gpus import find_gpu
from tracefit.replay.deployment.models.finding import find_model
from tracefit.replay.deployment.models.model import Model
from tracefit.replay.deployment.serve_line import read_line
from tracefit.replay.simulator.fleet import Fleet
from tracefit.replay.simulator.replica import FLASHINFER_SAMPLER
from tracefit.replay.traces.trace import Trace
from tracefit.replay.workload.options import Load
from tracefit.replay.workload.workload import Workload

log = logging.getLogger(__name__)

_REQUESTS_FOR_EACH_SLOT = 10
_LONGEST = 2**20
_FLAGS = {
    "tp": "tensor_parallel_size",
    "pp": "pipeline_parallel_size",
    "kv_dtype": "kv_cache_dtype",
    "prefix_caching": "enable_prefix_caching",
    **{
        name: name
        for name in (
            "vllm_version", "max_num_seqs", "max_num_batched_tokens", "max_model_len",
            "gpu_memory_utilization", "async_scheduling", "enforce_eager", "stream_interval",
            "speculative_config", "acceptance_rate", "prefill_replicas", "kv_transfer_gb_s",
        )
    },
}  # fmt: skip
_SIXTEEN_BIT = ("bf16", "fp16", "bfloat16", "float16", "auto")


class Point(BaseModel):
    """The columns that are read, besides the flags in `_FLAGS`. Empty cells are unknown."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    gpu: str
    model_key: str | None = None
    model: str | None = None
    config_file: str | None = None
    serve_flags: str = ""
    dp: PositiveInt = 1
    dp_attention: bool = False
    ep: PositiveInt = 1
    speculative: str | None = None
    disaggregated: bool = False
    doubt: str | None = None
    weight_dtype: str = "auto"
    config_quality: str = "full"
    kv_cache_tokens: PositiveInt | None = None
    load_kind: Literal["closed", "poisson", "open", "trace"] | None = None
    concurrency: PositiveInt | None = None
    rate_rps: PositiveFloat | None = None
    num_requests: PositiveInt | None = None
    raw_path: str | None = None
    ttft_mean_ms: PositiveFloat | None = None
    tpot_mean_ms: PositiveFloat | None = None
    e2e_mean_ms: PositiveFloat | None = None


class _Lengths(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    nominal: float | None = Field(default=None, ge=1, le=2**24)
    mean: float | None = Field(default=None, ge=1, le=2**24)
    min: float | None = Field(default=None, ge=1, le=2**24)
    max: float | None = Field(default=None, ge=1, le=2**24)


@dataclass(frozen=True)
class PointCase:
    """A row and its case."""

    row: dict[str, str]
    case: Case


def read_points(path: Path, gpu_file: Path | None = None, *, doubtful: bool = False) -> list[PointCase]:
    """The rows that can be simulated. One that cannot, or is in doubt, is skipped with a warning."""
    points = []
    for line, row in _rows(path):
        name = row.get("point_id", f"line {line}")
        try:
            point = Point.model_validate(row)
            if reason := _obstacle(point, row) or (point.doubt and not doubtful and "its doubt is filled in"):
                log.warning("%s, line %d: skipped, because %s.", path, line, reason)
            else:
                points.append(PointCase(row, _case(name, point, row, path.parent, gpu_file)))
        except ValidationError as error:
            raise InputError(f"{path}, line {line}: {explain(error)}.") from None
        except InputError as error:
            if not row.get("doubt"):
                raise InputError(f"{path}, line {line}: {error}") from None
            log.warning("%s, line %d: skipped. %s", path, line, error)
    if not points:
        raise InputError(f"{path} has no point to calibrate on. docs/planning.md lists its columns.")
    return points


def _obstacle(point: Point, row: dict[str, str]) -> str | None:
    """What the row leaves open, or a column that names a flag that is not simulated and changes it."""
    if point.disaggregated and "prefill_replicas" not in row:
        return "it is disaggregated, and prefill_replicas is not given"
    if point.speculative and "acceptance_rate" not in row:
        return "it is speculative, and acceptance_rate is not given"
    for each in (each for each in table().values() if each.effect == "not_simulated"):
        value = row.get(each.name) or row.get((each.also or "")[1:] if len(each.also or "") > 2 else "")
        if value and each.canonical(value) not in (each.canonical(each.default), str(each.default).lower()):
            return f"{each.name} is not modelled"
    return None


def _rows(path: Path) -> list[Line]:
    """A misspelt flag would silently take its default. Other unknown columns are the user's own notes."""
    text = read_text(path, 16 * MIB, "a CSV file of points, and a log as a source", errors="replace")
    if not (sheet := read_sheet(path, text, ["gpu"])):
        raise InputError(
            f"{path} has no point to calibrate on: no line names a gpu column. See docs/planning.md."
        )
    header, rows = sheet
    for name in filter(None, header):
        near = difflib.get_close_matches(name, {*_FLAGS, *Point.model_fields} - {*header}, 1, 0.9)
        if near or (name in _FLAGS.values() and name not in _FLAGS):
            meant = near[0] if near else next(column for column, flag in _FLAGS.items() if flag == name)
            raise InputError(f"{path} has a column {name}, which is not read. Did you mean {meant}?")
    return rows


def _model(point: Point, named: str | None, folder: Path) -> Model:
    """A config_file may be another checkpoint's of the same shape, so its context limit is lifted."""
    if point.config_file:
        places = (
            each / point.config_file for each in (folder, folder / "configs", folder.parent / "configs")
        )
        found = find_model(str(next((each for each in places if each.is_file()), folder / point.config_file)))
        return replace(found, name=point.model_key or found.name, max_len=_LONGEST, stated_len=_LONGEST)
    if not (name := point.model_key or point.model or named):
        raise InputError("The point names no model. Fill in model_key or model.")
    return find_model(name)


def _fleet(point: Point, row: dict[str, str], folder: Path, gpu_file: Path | None) -> Fleet:
    """The columns add to serve_flags."""
    line = read_line(point.serve_flags)
    model = _model(point, line.model, folder)
    flags: dict[str, Any] = {flag: row[column] for column, flag in _FLAGS.items() if column in row}
    if not re.match(r"v?\d+\.\d", flags.get("vllm_version", "0.0")):
        del flags["vllm_version"]  # a nightly build
    if point.speculative and point.speculative.startswith("{"):
        flags["speculative_config"] = point.speculative
    if point.dp > 1:
        flags["data_parallel_size" if point.dp_attention else "replicas"] = point.dp
    if point.ep > 1:
        flags["enable_expert_parallel"] = True
    if point.weight_dtype not in _SIXTEEN_BIT and not (point.config_file and model.precision.name):
        flags["quantization"] = point.weight_dtype
    flags = {"max_model_len": "auto", **flags, **line.flags}
    if point.speculative and "speculative_config" not in flags:
        raise InputError(
            "The point is speculative. Give its speculative_config, in that column or serve_flags."
        )
    # Benchmarks mostly run vLLM's image, in which older versions too have the sampler that needs less memory.
    env = line.env if point.kv_cache_tokens else {FLASHINFER_SAMPLER: "1", **line.env}
    fleet = Fleet.of(model, find_gpu(point.gpu, gpu_file), replace(line, flags=flags, env=env))
    # The server did start, so a cache that comes out too small for max_model_len is our error, not its.
    if refusal := fleet.with_flags(max_model_len="auto").with_cache(point.kv_cache_tokens).refusal():
        raise InputError(refusal)
    return fleet


def _case(name: str, point: Point, row: dict[str, str], folder: Path, gpu_file: Path | None) -> Case:
    fleet = _fleet(point, row, folder, gpu_file)
    load = Load(concurrency=point.concurrency) if point.load_kind in ("closed", None) else Load()
    frame = _requests(point, row, load, folder)
    workload = Workload(name, "all", Trace.from_frame(name, frame).requests.with_columns(lead_in=False))
    config = fleet.with_cache(point.kv_cache_tokens).replica.scheduler
    workload = workload.prepare(load, min(config.max_model_len, config.longest_request))
    # Where the flags or the client's distance are unknown, TTFT says little about the GPU.
    metrics = ("tpot",) if point.config_quality == "partial" else METRICS
    means = {metric: mean for metric in metrics if (mean := getattr(point, f"{metric}_mean_ms"))}
    streamed = np.flatnonzero(workload.requests["output_tokens"].to_numpy() > 1)
    if not len(streamed):
        means.pop("tpot", None)
    if {"ttft", "tpot"} <= means.keys():
        means.pop("e2e", None)  # it follows from them
    if not means:
        raise InputError("The point has no latency. Fill in tpot_mean_ms, ttft_mean_ms or both.")
    observed = [
        Observation(metric, streamed if metric == "tpot" else np.arange(frame.height), mean, name)
        for metric, mean in means.items()
    ]
    return Case(
        name,
        fleet,
        workload,
        load,
        observed,
        point.kv_cache_tokens,
        front_end=point.load_kind != "trace",
    )


def _requests(point: Point, row: dict[str, str], load: Load, folder: Path) -> pl.DataFrame:
    if point.load_kind == "trace":
        if not point.raw_path:
            raise InputError("A point whose load_kind is trace needs raw_path, the folder of its requests.")
        return read_requests(folder / point.raw_path)
    if not (load.concurrency or point.rate_rps):
        raise InputError("The point has no load. Fill in concurrency, or rate_rps with load_kind poisson.")
    usual = _REQUESTS_FOR_EACH_SLOT * (load.concurrency or 50)
    count, rng = min(point.num_requests or usual, MOST_REQUESTS), np.random.default_rng(0)
    columns = {f"{side}_tokens": rng.permutation(_lengths(side, row, count)) for side in ("prompt", "output")}
    if point.rate_rps and not load.concurrency:
        return pl.DataFrame(columns | {"arrival_s": rng.exponential(1 / point.rate_rps, count).cumsum()})
    return pl.DataFrame(columns)


def _lengths(side: str, row: dict[str, str], count: int) -> Any:
    """Evenly spread from the least to the most, or all at the mean."""
    given = _Lengths.model_validate({key: row.get(f"{side}_{key}") for key in _Lengths.model_fields})
    if not (centre := given.mean or given.nominal or given.max):
        raise InputError(f"The point has no {side} length. Fill in {side}_nominal or {side}_mean.")
    low, high = (given.min, given.max) if given.min and given.max and not given.mean else (centre, centre)
    return np.rint(low + (high - low) * (np.arange(count) + 0.5) / count).astype(np.int32)
