"""The `kv` job: the memory budget, and whether the traffic fits the KV cache."""

from collections import Counter
from dataclasses import asdict, dataclass, field, replace

import numpy as np
import polars as pl

from tracefit.analysis.document.model import Document, Section, Table
from tracefit.analysis.document.result import Result
from tracefit.analysis.jobs.job import StoreOrPath, job
from tracefit.analysis.jobs.requests import KvRequest
from tracefit.analysis.store import open_store
from tracefit.analysis.store.traces import resolve_workload
from tracefit.replay.core.errors import InputError
from tracefit.replay.runs import diagnostics
from tracefit.replay.simulator import startup
from tracefit.replay.simulator.fleet import Fleet
from tracefit.replay.simulator.memory import GIB
from tracefit.replay.workload.options import Load, Selection
from tracefit.replay.workload.synth import parse_shape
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
class DemandOverTime:
    """The demand on the fullest replica in one stretch of the run."""

    start_s: float
    mean_tokens: int
    peak_tokens: int


@dataclass(frozen=True)
class CacheDemand:
    """What a trace would hold in a cache with no limit, growth during decoding included."""

    requests: int
    over_max_model_len: float  # the share of requests, which are left out of the rest
    peak_tokens: int | None = None
    time_over_capacity: float | None = None  # a share of the run
    peak_waiting: int | None = None
    preemptions: int | None = None  # with the cache as it is
    periods: list[DemandOverTime] = field(default_factory=list)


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
    fits: bool  # vLLM would start, and the cache holds the shape or the trace
    message: str | None
    shape: str | None = None
    requests_that_fit: int | None = None
    batches: list[BatchRow] = field(default_factory=list)
    demand: CacheDemand | None = None
    warnings: list[str] = field(default_factory=list)
    gpu_count: int = 1  # of one replica
    data_parallel_size: int = 1
    cache_groups: list[str] = field(default_factory=list)
    block_size: int = 0


def kv_fit(fleet: Fleet, shape: tuple[int, int] | None = None) -> KvFit:
    """The budget of `deployment`, and how many requests of `shape` (prompt, output) it holds."""
    config, budget, refusal = fleet.replica.scheduler, fleet.replica.memory, fleet.refusal()
    possible = fleet.replica.weights_fit and not startup.of_topology(fleet.replica)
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
        fits=refusal is None and (not shape or count > 0),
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
    demand = CacheDemand(len(lengths), over)
    if not fit.batches or over == 1:
        return replace(fit, fits=False, demand=demand)

    # A shape is answered without numba, which takes a second to import.
    from tracefit.analysis.whatif.runner import run
    from tracefit.replay.simulator.engine.simulation import Traffic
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
    actual = run(
        Traffic.of(workload.prepare(load, config.max_model_len), turns=load.wait_for_turns), fleet, load
    )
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
        preemptions=len(actual.preemptions),
        periods=[
            DemandOverTime(
                float(i * t_s[-1] / _PERIODS), int(tokens[period == i].mean()), int(tokens[period == i].max())
            )
            for i in np.unique(period)
        ],
    )
    fits = fit.starts and not over and tokens.max() <= fit.context_tokens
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


_BAR = 30


@dataclass(frozen=True)
class KvResult(KvFit, Result):
    def document(self) -> Document:
        evidence = [*filter(None, [self.message])]
        evidence.append(
            f"A token takes {self.kv_bytes_per_token:,} bytes, and the cache holds {self.kv_tokens:,} tokens."
        )
        if self.data_parallel_size > 1:
            evidence.append(
                f"That and all below is for each of the {self.data_parallel_size} data-parallel ranks."
            )
        if set(self.cache_groups) != {"full"}:
            groups = ", ".join(f"{count} {kind}" for kind, count in Counter(self.cache_groups).items())
            evidence.append(
                f"Its cache groups are {groups}, in blocks of {self.block_size:,} tokens. Windows and states "
                f"do not grow with a request, so that is room for {self.context_tokens:,} tokens of context."
            )
        if self.requests_that_fit is not None:
            evidence.append(
                f"{self.requests_that_fit:,} requests of {self.shape} fit at once; max_num_seqs is "
                f"{self.max_num_seqs:,}."
            )
        memory = [(name, round(size, 2)) for name, size in (self.memory_gib or {}).items()]
        document = Document(
            f"{self.model} on {self.gpu_count} × {self.gpu or 'GPU'} (ESTIMATED)",
            f"Fits: {'yes' if self.fits else 'no'}",
            evidence=evidence,
            table=Table(("each GPU", "GiB"), memory) if memory else None,
            warnings=self.warnings,
        )
        if batches := [(row.batch, row.tokens_each, row.fits) for row in self.batches]:
            table = Table(
                ("max_num_seqs", "tokens each", f"{self.shape} fits"), batches
            ).without_empty_columns()
            document.sections.append(Section("A full batch", tables=[table]))
        if self.demand:
            document.sections.append(self._demand(self.demand))
        return document

    def _demand(self, demand: CacheDemand) -> Section:
        lines = [
            f"{demand.over_max_model_len:.2%} of {demand.requests:,} requests exceed max_model_len "
            f"{self.max_model_len:,}."
        ]
        if demand.peak_tokens is None:
            return Section("The trace", lines)
        lines.append(
            f"With no limit on the cache, the others' demand peaks at {demand.peak_tokens:,} tokens and is "
            f"over capacity {demand.time_over_capacity:.1%} of the time. With the cache as it is, there are "
            f"{demand.preemptions:,} preemptions."
        )
        if (demand.peak_waiting or 0) > self.max_num_seqs:
            lines.append(
                f"Up to {demand.peak_waiting:,} requests wait even so: more cache alone would not serve this "
                "load."
            )
        scale = _BAR / max(demand.peak_tokens, self.context_tokens)
        room, rows = round(self.context_tokens * scale), []
        for period in demand.periods:
            bar = ("█" * round(period.peak_tokens * scale)).ljust(room)
            share = f"{period.peak_tokens / self.context_tokens:4.0%} {bar[:room]}|{bar[room:]}"
            rows.append((period.start_s, period.mean_tokens, period.peak_tokens, share))
        return Section(
            "The trace, SIMULATED",
            lines,
            [Table(("from s", "mean tokens", "peak tokens", "peak against capacity"), rows)],
        )


@job(KvRequest)
def kv(store: StoreOrPath, request: KvRequest) -> KvResult:
    """Give a GPU's memory budget, and whether a shape or a trace fits the KV cache."""
    if request.trace and request.shape:
        raise InputError("Give a trace or --shape, not both.")
    if not request.trace and (dict(request.selection), dict(request.load)) != (
        dict(Selection()),
        dict(Load()),
    ):
        raise InputError("The options that choose and offer requests need a trace. Name one, or drop them.")
    fleet = request.server.fleet(check=False)
    if not request.trace:
        return KvResult(**vars(kv_fit(fleet, parse_shape(request.shape) if request.shape else None)))
    workload = resolve_workload(
        open_store(store), request.trace, request.selection, served=fleet.replica.log_names
    )
    return KvResult(**vars(trace_fit(fleet, workload, request.load)))
