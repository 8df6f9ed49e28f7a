"""Writes a workload as the client's schedule."""

from pathlib import Path

import msgspec
import polars as pl

from tracefit.replay.client.messages import Settings
from tracefit.replay.core.errors import InputError
from tracefit.replay.workload.options import Load
from tracefit.replay.workload.workload import Workload

_TURN_FIELDS = ("request_id", "prompt_tokens", "output_tokens", "lead_in", "hash_ids", "think_us", "priority")


def check_processes(load: Load, processes: int) -> None:
    """Refuse a load that cannot be split."""
    if processes > 1 and (load.gate or load.max_in_flight):
        raise InputError(
            "A gate or max_in_flight is one queue, which processes cannot share. Use --processes 1."
        )


def write_schedule(path: Path, workload: Workload, load: Load, settings: Settings) -> None:
    """`settings` says how to reach the server; the rest comes from the workload and the load."""
    check_processes(load, settings.processes)

    def microseconds(column: str) -> pl.Expr:
        return (pl.col(column).fill_null(0) * 1e6 / load.speed).round().cast(pl.Int64)

    requests = workload.requests.with_columns(
        arrival_us=0 if load.concurrency else microseconds("arrival_s"),
        think_us=microseconds("think_s"),
        priority=pl.col("priority") if "priority" in workload.requests.columns else 0,
    )
    requests = _with_turns(requests) if load.wait_for_turns else requests.select(*_TURN_FIELDS, "arrival_us")
    processes = min(settings.processes, load.concurrency or settings.processes)
    slots = [len(range(i, load.concurrency, processes)) for i in range(processes)] if load.concurrency else []
    settings = msgspec.structs.replace(
        settings,
        seed=workload.seed,
        hash_block_size=workload.hash_block_size or 0,
        first_us=min(requests["arrival_us"][0], 0),
        slots=slots,
        processes=processes,
        max_in_flight=load.max_in_flight,
        gate=load.gate,
        gate_timeout_us=round(load.gate_timeout_s * 1e6),
    )
    if processes > 1:
        requests = requests.with_columns(process=_shares(requests["output_tokens"], slots or [1] * processes))
    with path.open("wb") as file:
        file.write(msgspec.json.encode(settings) + b"\n")
        for rows in requests.iter_slices(10_000):
            file.write(rows.write_ndjson().encode())


def _with_turns(requests: pl.DataFrame) -> pl.DataFrame:
    """One row a session: its first turn, holding the later ones."""
    alone = pl.when(pl.col("session").is_null()).then("request_id").alias("alone")
    return (
        requests.group_by("session", alone, maintain_order=True)
        .agg(pl.col(*_TURN_FIELDS, "arrival_us").first(), turns=pl.struct(*_TURN_FIELDS).slice(1))
        .drop("session", "alone")
    )


def _shares(output_tokens: pl.Series, slots: list[int]) -> pl.Series:
    """Each request goes to the process with the least work for each of its slots, so that all end
    together.
    """
    work, chosen = [0.0] * len(slots), []
    for tokens in output_tokens:
        process = work.index(min(work))
        work[process] += tokens / slots[process]
        chosen.append(process)
    return pl.Series(chosen)
