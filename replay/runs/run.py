"""The Run: what every way of running a workload yields, measured or simulated.

Times are whole microseconds from the first measured arrival. Lead-in and warm-up requests have no rows.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import polars as pl

from tracefit.replay.core.errors import InputError
from tracefit.replay.workload.options import Load
from tracefit.replay.workload.workload import Workload

OK = "ok"

REQUEST_SCHEMA = pl.Schema(
    {
        "request_id": pl.Int64(),  # the trace's
        "status": pl.String(),  # OK, or the reason for the failure
        "prompt_tokens": pl.Int32(),
        "output_tokens": pl.Int32(),  # those that came
        "cached_tokens": pl.Int32(),  # found in the prefix cache at first admission, where known
        "offloaded_tokens": pl.Int32(),  # those of them that came from the CPU, known in a simulation only
        "replica": pl.Int32(),
        "arrival_us": pl.Int64(),
        "sent_us": pl.Int64(),
        "late_us": pl.Int64(),  # the part of the wait that is the client's own fault
        "late_tokens": pl.Int32(),  # tokens whose time the client blurred by reading late
        "first_us": pl.Int64(),  # null when no token came
        "last_us": pl.Int64(),
        "ended_us": pl.Int64(),  # when the client saw a failed request end
        "worst_gap_us": pl.Int64(),  # null with fewer than two tokens
        "token_us": pl.List(pl.Int64()),  # each token's time; merged tokens, and only they, share one
    }
)

METRIC_SCHEMA = pl.Schema(
    {
        "t_us": pl.Int64(),
        "replica": pl.Int32(),
        "running": pl.Int32(),
        "waiting": pl.Int32(),
        "kv_usage": pl.Float64(),  # 0 to 1
        "preemptions_total": pl.Int64(),  # this and the next two count from the first measured arrival
        "prefix_queries_total": pl.Int64(),
        "prefix_hits_total": pl.Int64(),
        "draft_tokens_total": pl.Int64(),  # of speculative decoding, likewise
        "accepted_tokens_total": pl.Int64(),
        "gpu_utilization": pl.Float64(),  # 0 to 1
        "gpu_memory_mib": pl.Float64(),
        "gpu_temperature_c": pl.Float64(),
        "gpu_clock_mhz": pl.Float64(),
        "gpu_power_w": pl.Float64(),
    }
)

PREEMPTION_SCHEMA = pl.Schema(
    {
        "request_id": pl.Int64(),  # null when unattributed
        "t_us": pl.Int64(),
        "stall_us": pl.Int64(),  # the victim's wait from its previous token to its next
        "tokens_at_risk": pl.Int64(),  # its prompt and output so far
        "recomputed_tokens": pl.Int64(),  # known in a simulation only
        "basis": pl.String(),  # exact, inferred or unattributed
    }
)

# What a request's time goes to once it is sent. It waits in the server's queue for one of the first three.
QUEUES = ("sequence_slots", "kv_cache", "token_budget")
PHASES = (*QUEUES, "other_prefills", "prefill", "decode", "preempted")
# Of requests that succeeded. Prefill is what the others leave, so the phases add up whatever the rounding.
PHASE_SCHEMA = pl.Schema(
    {"request_id": pl.Int64(), **{f"{name}_us": pl.Int64() for name in PHASES if name != "prefill"}}
)


def conform(frame: pl.DataFrame, schema: pl.Schema) -> pl.DataFrame:
    """`frame` with exactly the columns and types of `schema`; those that it lacks are null."""
    given = {column.name: column for column in frame.iter_columns()}
    nothing = pl.Series([None]).new_from_index(0, frame.height)
    columns = ((given.get(name, nothing).alias(name), dtype) for name, dtype in schema.items())
    return pl.DataFrame([each if each.dtype == dtype else each.cast(dtype) for each, dtype in columns])


@dataclass(frozen=True)
class Tables:
    """Some or all of a run's rows."""

    requests: pl.DataFrame = field(default_factory=lambda: pl.DataFrame(schema=REQUEST_SCHEMA))
    metrics: pl.DataFrame = field(default_factory=lambda: pl.DataFrame(schema=METRIC_SCHEMA))
    preemptions: pl.DataFrame = field(default_factory=lambda: pl.DataFrame(schema=PREEMPTION_SCHEMA))
    phases: pl.DataFrame = field(default_factory=lambda: pl.DataFrame(schema=PHASE_SCHEMA))

    @classmethod
    def concat(cls, batches: Iterable["Tables"]) -> "Tables":
        """All of `batches` as one."""
        every = [cls(), *batches]
        return cls(
            pl.concat(batch.requests for batch in every),
            pl.concat(batch.metrics for batch in every),
            pl.concat(batch.preemptions for batch in every),
            pl.concat(batch.phases for batch in every),
        )


@dataclass
class RunInfo:
    """What served the run. Its producer may add to it until the last batch."""

    source: Literal["measured", "emulated", "simulated"]
    model: str | None = None
    model_revision: str | None = None
    gpu: str | None = None
    gpu_count: int | None = None  # over all replicas
    gpu_uuid: str | None = None
    replicas: int = 1
    endpoint: str | None = None
    engine: str = "vllm"
    engine_version: str | None = None
    requested_config: dict[str, Any] = field(default_factory=dict)  # vLLM's flags, as in max_num_seqs
    effective_config: dict[str, Any] = field(default_factory=dict)
    unverified: list[str] = field(default_factory=list)  # requested flags that could not be read back
    kv_tokens: int | None = None  # of one replica, as vLLM states it
    max_model_len: int | None = None
    clock: str | None = None  # kernel, monotonic or simulated
    prediction: dict[str, Any] | None = None  # of a simulated run: its range, and what it rests on
    warnings: list[str] = field(default_factory=list)
    prompts: str | None = None  # of a live run: random or corpus


@dataclass
class Run:
    """A run whose rows come in batches, so that memory stays bounded. `batches` can be read once."""

    info: RunInfo
    workload: Workload  # as run: after `Workload.prepare`
    load: Load
    batches: Iterable[Tables]
    # What `summarize` has read: the rows, and the gaps between their tokens, counted.
    without_tokens: tuple[Tables, pl.DataFrame] | None = field(default=None, init=False, repr=False)
    _begun: object = field(default=None, init=False, repr=False)

    def read(self) -> Iterable[Tables]:
        """The batches. Those that are made as they are read would come up short a second time."""
        if self._begun is self.batches and isinstance(self.batches, Iterator):
            raise InputError(
                "This run's rows have been read already, or their reading broke off. Run it again."
            )
        self._begun = self.batches
        return self.batches

    def collect(self) -> Tables:
        """Finish the run and hold all of its rows in memory."""
        tables = Tables.concat(self.read())
        self.batches = [tables]
        return tables
