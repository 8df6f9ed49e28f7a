"""Does the traffic fit the KV cache? The memory budget, and demand against capacity."""

from dataclasses import asdict, dataclass, field, replace

import numpy as np
import polars as pl

from tracefit.replay.runs import diagnostics
from tracefit.replay.simulator import validation
from tracefit.replay.simulator.fleet import Fleet
from tracefit.replay.simulator.memory import GIB
from tracefit.replay.workload.options import Load
from tracefit.replay.workload.workload import Workload

_BATCH_SIZES = (1, 8, 16, 32, 64, 128, 256, 512, 1024)
_PERIODS = 12
_MOST_BLOCKS = 2**23


@dataclass(frozen=True)
class BatchRow:
    """What the cache holds with max_num_seqs set to `batch`, which changes vLLM's activation peak too."""

    batch: int
    tokens_each: int  # the longest request of which a full batch fits
    fits: bool | None  # a full batch of the shape, at its last token


@dataclass(frozen=True)
class Period:
    """The demand on the fullest replica in one stretch of the run."""

    start_s: float
    mean_tokens: int
    peak_tokens: int


@dataclass(frozen=True)
class Demand:
    """What a trace would hold in a cache with no limit, growth during decoding included."""

    requests: int
    over_max_model_len: float  # the share of requests, which are left out of the rest
    peak_tokens: int | None = None
    time_over_capacity: float | None = None  # a share of the run
    peak_waiting: int | None = None
    preemptions: int | None = None  # with the cache as it is
    periods: list[Period] = field(default_factory=list)


@dataclass(frozen=True)
class KvFit:
    """The answer of `tracefit kv`. Sizes are those of one replica, or one data-parallel rank of it."""

    model: str
    gpu: str | None
    tensor_parallel_size: int
    memory_gib: dict[str, float] | None  # of each GPU
    kv_bytes_per_token: int  # over all GPUs
    kv_tokens: int  # as vLLM states it
    context_tokens: int  # what a full batch of requests can hold
    max_model_len: int
    max_num_seqs: int
    weights_fit: bool
    smallest_tensor_parallel_size: int | None
    starts: bool  # whether vLLM would
    fits: bool  # the weights, and the shape or the trace; with neither, one request of max_model_len
    message: str | None
    shape: str | None = None
    requests_that_fit: int | None = None
    batches: list[BatchRow] = field(default_factory=list)
    demand: Demand | None = None
    warnings: list[str] = field(default_factory=list)
    gpu_count: int = 1  # of one replica
    data_parallel_size: int = 1
    cache_groups: list[str] = field(default_factory=list)
    block_size: int = 0


def kv_fit(fleet: Fleet, shape: tuple[int, int] | None = None) -> KvFit:
    """The budget of `deployment`, and how many requests of `shape` (prompt, output) it holds."""
    config, budget, refusal = fleet.replica.scheduler, fleet.replica.memory, fleet.refusal()
    possible = fleet.replica.weights_fit and not validation.of_topology(fleet.replica)
    count = _how_many(fleet, sum(shape)) if shape and possible else 0
    warnings: list[str] = [warning for warning in fleet.warnings if warning != refusal and possible]
    if shape and sum(shape) > config.max_model_len:
        warnings.append(diagnostics.SHAPE_TOO_LONG(max_model_len=config.max_model_len))
    memory_gib = None
    if budget:
        memory_gib = {
            name: size / GIB for name, size in (asdict(budget) | {"cache": fleet.replica.kv_bytes}).items()
        }
    return KvFit(
        model=fleet.replica.model.name,
        gpu=fleet.replica.gpu.name if fleet.replica.gpu else None,
        tensor_parallel_size=fleet.replica.parallel.tensor,
        memory_gib=memory_gib,
        kv_bytes_per_token=fleet.replica.kv_bytes_per_token,
        kv_tokens=fleet.replica.kv_tokens,
        context_tokens=_room(fleet),
        max_model_len=config.max_model_len,
        max_num_seqs=config.max_num_seqs,
        weights_fit=fleet.replica.weights_fit,
        smallest_tensor_parallel_size=fleet.replica.smallest_tensor_parallel(),
        starts=refusal is None,
        fits=count > 0 if shape else refusal is None,
        message=refusal,
        shape=f"{shape[0]}/{shape[1]}" if shape else None,
        requests_that_fit=count if shape else None,
        batches=[_batch_row(fleet, size, shape) for size in _BATCH_SIZES if possible],
        warnings=warnings,
        gpu_count=fleet.replica.parallel.gpus,
        data_parallel_size=fleet.replica.parallel.data,
        cache_groups=[group.kind for group in config.cache_groups],
        block_size=config.block_size,
    )


def trace_fit(fleet: Fleet, workload: Workload, load: Load) -> KvFit:
    """`kv_fit` with the demand of `workload`, which fits if none is too long and its peak has room."""
    fit, config = kv_fit(fleet), fleet.replica.scheduler
    lengths = workload.measured.select(
        pl.col("prompt_tokens").cast(pl.Int64) + pl.col("output_tokens")
    ).to_series()
    over = int((lengths > config.max_model_len).sum()) / len(lengths)
    demand = Demand(len(lengths), over)
    if not fit.batches or over == 1:
        return replace(fit, fits=False, demand=demand)

    from tracefit.replay.simulator.simulate import simulate

    load = load.model_copy(update={"too_long": "skip"}) if load.too_long == "refuse" else load
    # Enough for the longest requests to fill a batch.
    longest = lengths.clip(upper_bound=config.max_model_len).top_k(config.max_num_seqs)
    blocks = sum(config.blocks_held(length + 1, decoding=False) for length in longest) + config.num_gpu_blocks
    unlimited = fleet.with_flags(
        num_gpu_blocks_override=min(
            blocks,
            max(_MOST_BLOCKS // (fleet.replicas * fleet.replica.parallel.data), 2 * config.num_gpu_blocks),
        ),
        max_model_len=config.max_model_len,
    )
    samples = simulate(workload, load, unlimited, token_times=False).collect().metrics
    actual = simulate(workload, load, fleet, token_times=False).collect()
    scale = (
        fit.context_tokens * (unlimited.replica.scheduler.num_gpu_blocks - 1) / (config.num_gpu_blocks - 1)
    )
    held = (
        samples.group_by("t_us")
        .agg(tokens=(pl.col("kv_usage").max() * scale).round().cast(pl.Int64))
        .sort("t_us")
    )
    t_s, tokens = held["t_us"].to_numpy() / 1e6, held["tokens"].to_numpy()
    period = np.minimum(t_s / t_s[-1] * _PERIODS, _PERIODS - 1).astype(int)
    demand = replace(
        demand,
        peak_tokens=int(tokens.max()),
        time_over_capacity=float(np.diff(t_s) @ (tokens[:-1] > fit.context_tokens) / t_s[-1]),
        peak_waiting=int(samples["waiting"].to_numpy().max()),
        preemptions=actual.preemptions.height,
        periods=[
            Period(
                float(i * t_s[-1] / _PERIODS), int(tokens[period == i].mean()), int(tokens[period == i].max())
            )
            for i in np.unique(period)
        ],
    )
    fits = not over and tokens.max() <= fit.context_tokens
    return replace(fit, fits=bool(fits), demand=demand, warnings=[*fit.warnings, *workload.warnings])


def _room(fleet: Fleet) -> int:
    config = fleet.replica.scheduler
    if all(group.kind == "full" for group in config.cache_groups):
        return max(0, config.longest_request - 1)
    # Windows and states take the same room in every request, however long it is.
    return max(0, config.longest_of(config.max_num_seqs) - 1) * config.max_num_seqs or fleet.replica.kv_tokens


def _how_many(fleet: Fleet, tokens: int) -> int:
    config = fleet.replica.scheduler
    if tokens > config.max_model_len:
        return 0
    return (config.num_gpu_blocks - 1) // config.blocks_held(tokens)


def _batch_row(fleet: Fleet, batch: int, shape: tuple[int, int] | None) -> BatchRow:
    sized = fleet.with_flags(max_num_seqs=batch, max_model_len=fleet.replica.scheduler.max_model_len)
    tokens = max(0, sized.replica.scheduler.longest_of(batch) - 1)
    fits = _how_many(sized, sum(shape)) >= batch if shape else None
    return BatchRow(batch, min(tokens, sized.replica.scheduler.max_model_len), fits)
