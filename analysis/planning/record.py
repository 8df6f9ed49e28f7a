"""A plan as data. The fields are the columns of `plans` and `plan_candidates`, which describe each one."""

import json
from dataclasses import asdict, dataclass, field, fields
from datetime import datetime
from typing import Any, Literal, TypedDict, TypeVar

import polars as pl

from tracefit.analysis.metrics.slo import Slo
from tracefit.analysis.store import Store, diagnostics
from tracefit.analysis.whatif.sizing import Sizing
from tracefit.replay.core.errors import InputError

Verdict = Literal["cheaper", "dearer", "tie"]
Advice = Literal["stay", "resize", "retune", "move"]  # from the least change to the most

RESIZED = "today's config"  # the `setup` of its points on the cost curve

_PLAN = "SELECT plans.*, p.diagnostics FROM plans JOIN parts.plans AS p USING (plan_id) WHERE plan_id = ?"
_CANDIDATES = "FROM plan_candidates WHERE plan_id = ? ORDER BY position"


@dataclass(frozen=True, kw_only=True)
class Choice(Sizing):
    """A candidate with its rank and its price. Its replicas include the spares."""

    position: int
    rank: int | None
    could_be_cheapest: bool
    held_back: bool
    shortens_context: bool
    gpu: str
    tensor_parallel_size: int
    pipeline_parallel_size: int
    data_parallel_size: int
    expert_parallel: bool
    gpus_per_replica: int | None
    prefill_replicas: int
    prefill_pool: str | None
    prefill_gpu_count: int | None
    prefill_serve_command: str | None
    speculative_tokens: int
    max_model_len: int
    routing: str
    quantization: str | None
    kv_cache_dtype: str
    quality_untested: bool
    flags: list[str]
    serve_command: str
    changed_flags: list[str] | None
    spares: int
    gpu_count: int | None
    rented_gpus: int | None
    gpu_price_per_hour: float | None
    price_source: str
    usd_per_hour: float | None
    usd_per_month: float | None
    usd_per_month_expected: float | None
    usd_per_month_fast: float | None
    usd_per_month_spot: float | None
    usd_per_m_output: float | None
    calibrated: bool
    slow_factor: float
    evidence: str | None

    @property
    def setup(self) -> str:
        """Such as `H100-SXM TP4 fp8`. A star marks a precision whose effect on answers was not tested."""
        words = {
            self.gpu: True,
            f"TP{self.tensor_parallel_size}": True,
            f"PP{self.pipeline_parallel_size}": self.pipeline_parallel_size > 1,
            f"DP{self.data_parallel_size}": self.data_parallel_size > 1,
            "EP": self.expert_parallel,
            str(self.quantization): self.quantization,
            "disaggregated": self.prefill_replicas,
            f"(prefill on {self.prefill_pool})": self.prefill_pool,
            f"draft-{self.speculative_tokens}": self.speculative_tokens,
            "fp8-KV": self.kv_cache_dtype.startswith("fp8"),
            f"context-{self.max_model_len}": self.shortens_context,
        }
        return " ".join(word for word, shown in words.items() if shown) + (
            "*" if self.quality_untested else ""
        )


class ClassAttainment(TypedDict):
    name: str
    attainment: float


@dataclass(frozen=True)
class WholeLog:
    """The best fleet over the whole log."""

    whole_slo_attainment: float
    worst_hour: int
    worst_hour_requests: int
    worst_hour_attainment: float
    class_attainments: list[ClassAttainment] | None


@dataclass(frozen=True)
class SafeRange:
    safe_max_num_seqs_low: int
    safe_max_num_seqs_high: int


class LatencyError(TypedDict):
    metric: str
    logged: float
    predicted: float
    error_pct: float


@dataclass(frozen=True)
class CurrentFleet:
    current_fleet: str
    current_usd_per_month: float | None
    current_slo_attainment: float
    current_worst_hour_attainment: float | None
    current_meets_slo: bool
    current_errors: list[LatencyError]
    current_gpu: str | None
    current_replicas: int | None
    current_gpu_count: int | None
    current_rented_gpus: int | None
    current_gpu_price: float | None
    current_serve_command: str | None
    current_runs_out_at: float | None = None


@dataclass(frozen=True)
class Saving:
    verdict: Verdict
    saving_usd_per_month: float
    saving_usd_per_month_expected: float
    saving_usd_per_month_fast: float
    saving_by_resizing: float
    saving_by_retuning: float
    saving_by_moving: float
    break_even_gpu_price: float | None
    resized_reason: str | None
    advice: Advice | None


@dataclass(frozen=True)
class Resized:
    """Today's config with only the replicas that it needs."""

    resized_replicas: int
    resized_replicas_fast: int
    resized_usd_per_month: float
    resized_usd_per_month_fast: float
    resized_gpu_count: int | None
    resized_break_even_gpu_price: float | None
    resized_verdict: Verdict


@dataclass(frozen=True)
class Scaling:
    hourly_replicas: list[int]
    hourly_usd_per_month: float | None
    hourly_slo_attainment: float
    hourly_worst_hour_attainment: float
    autoscaled_usd_per_month: float | None
    autoscaled_slo_attainment: float
    autoscaled_worst_hour_attainment: float
    autoscaled_meets_slo: bool
    autoscaled_target_requests: float
    autoscaled_cold_starts: int
    reserved_replicas: int
    reserved_usd_per_month: float | None
    autoscaled_min_replicas: int | None
    autoscaled_max_replicas: int | None
    spot_usd_per_month: float | None
    cold_start_s: float
    scale_lag_s: float
    reserved_discount: float


class Alternative(TypedDict):
    name: str
    flags: list[str]
    replicas: int | None
    gpu_count: int | None
    usd_per_month: float | None


@dataclass(frozen=True)
class LongPrompts:
    long_prompt_tokens: int
    long_prompt_share: float
    long_prompt_ttft_ms: float
    long_prompt_alternatives: list[Alternative]


@dataclass(frozen=True)
class ApiCost:
    api_usd_per_month: float
    api_break_even: float | None
    api_break_even_tokens_per_month: float | None
    api_compared_up_to: float | None
    api_cached_share: float | None
    repeated_prefix_share: float


class CurvePoint(TypedDict):
    """The fleet that one setup needs at a multiple of the planned traffic."""

    volume: float
    setup: str
    gpu: str
    replicas: int
    gpu_count: int
    rented_gpus: int
    usd_per_month: float


class StockRow(TypedDict):
    """The GPUs of one kind that a cluster uses, and what they cost."""

    gpu: str
    used: int
    owned: int  # of those that are used
    rented: int  # in whole nodes, so some may be idle
    available: int | None
    short: int  # of the rented ones, those beyond what is available
    usd_per_month: float


@dataclass(frozen=True)
class ClusterShare:
    """The cluster that a plan is part of, and then this model's share of it."""

    cluster_id: str
    cluster_models: int
    cluster_stock: list[StockRow]
    cluster_left_out: int
    cluster_sharing_saves: float | None
    cluster_model: str = ""
    cluster_log_names: list[str] = field(default_factory=list)
    cluster_hosted: bool = False
    cluster_usd_per_month: float | None = None
    cluster_api_usd_per_month: float | None = None


# The parts that a plan may lack. The first field of each is null exactly where it does.
_PARTS: dict[str, Any] = {
    "whole_log": WholeLog,
    "safe": SafeRange,
    "current": CurrentFleet,
    "saving": Saving,
    "resized": Resized,
    "scaling": Scaling,
    "long_prompts": LongPrompts,
    "api": ApiCost,
    "cluster": ClusterShare,
}
_Record = TypeVar("_Record")


@dataclass
class Plan:
    plan_id: str
    made_at: datetime
    trace: str
    trace_version: int | None
    workload: str
    period_since: datetime | None
    period_until: datetime | None
    requests: int
    model: str
    growth: float
    speed: float
    hours: int | None
    longest_request: int
    simulated: int
    reused: int
    measured_runs: list[str]
    slo: Slo
    choices: list[Choice]  # the best first; after those that meet the SLO come those that miss it
    kept_headroom: float | None
    tokens_per_month: float | None
    peak_itl_p50_ms: float | None = None
    peak_itl_p99_ms: float | None = None
    cost_curve: list[CurvePoint] | None = None
    whole_log: WholeLog | None = None
    safe: SafeRange | None = None
    current: CurrentFleet | None = None
    saving: Saving | None = None
    resized: Resized | None = None
    scaling: Scaling | None = None
    long_prompts: LongPrompts | None = None
    api: ApiCost | None = None
    cluster: ClusterShare | None = None
    answers: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def candidates(self) -> list[Choice]:
        """The choices that meet the SLO."""
        return [each for each in self.choices if each.rank]

    @property
    def best(self) -> Choice:
        """The answer, or else the choice that comes closest."""
        return (self.candidates or self.choices)[0]

    def _row(self) -> dict[str, Any]:
        row = {name: value for name, value in vars(self).items() if name not in ("slo", "choices", *_PARTS)}
        for name, kind in _PARTS.items():
            part = getattr(self, name)
            row |= asdict(part) if part else dict.fromkeys(each.name for each in fields(kind))
        return row | self.slo.as_columns()

    def as_json(self) -> dict[str, Any]:
        """The plan's row of `plans`, with the rows of its `candidates` and of those `rejected`."""
        about = {"plan_id": self.plan_id, "trace": self.trace, "model": self.model, "growth": self.growth}
        rows = [about | {"source": "simulated"} | asdict(each) for each in self.choices]
        return self._row() | {
            "source": "simulated",
            "current_errors": self.current.current_errors if self.current else [],
            "candidates": [row for row in rows if row["rank"]],
            "rejected": [row for row in rows if not row["rank"]],
        }

    @classmethod
    def from_json(cls, row: dict[str, Any]) -> "Plan":
        parts = {
            name: None if row[fields(kind)[0].name] is None else _picked(kind, row)
            for name, kind in _PARTS.items()
        }
        choices = sorted([*row["candidates"], *row["rejected"]], key=lambda each: each["position"])
        typed = {"slo": Slo.from_columns(row), "choices": [_picked(Choice, each) for each in choices]}
        return _picked(cls, row | parts | typed)

    def save(self, store: Store, for_reuse: pl.DataFrame) -> None:
        """`for_reuse` has the columns of each choice from which later plans take its results."""
        choices = pl.DataFrame([*map(asdict, self.choices)], infer_schema_length=None).hstack(for_reuse)
        errors = self.current and self.current.current_errors
        stored = {
            "current_errors": json.dumps(errors) if errors else None,
            **diagnostics.as_columns(self.warnings),
        }
        # The plan's own row comes last, so that no reader finds a plan without its candidates.
        store.append("plan_candidates", choices.with_columns(plan_id=pl.lit(self.plan_id)))
        store.append_row("plans", self._row() | stored)

    @classmethod
    def load(cls, store: Store, plan_id: str) -> "Plan":
        if (plans := store.query(_PLAN, [plan_id])).is_empty():
            raise InputError(f"The store has no plan {plan_id}. The `plans` view lists them.")
        row = plans.row(0, named=True)
        row |= {
            "warnings": diagnostics.from_columns(row),
            "current_errors": json.loads(row["current_errors"] or "[]"),
        }
        return cls.from_json(
            row | {"candidates": store.query(_CANDIDATES, [plan_id]).to_dicts(), "rejected": []}
        )


def _picked(kind: type[_Record], row: dict[str, Any]) -> _Record:
    return kind(**{each.name: row[each.name] for each in fields(kind)})  # type: ignore[arg-type]


def best_of_each_setup(choices: list[Choice]) -> list[Choice]:
    best: dict[str, Choice] = {}
    for each in choices:
        best.setdefault(each.setup, each)
    return [*best.values()]
