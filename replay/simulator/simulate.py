"""A workload on a simulated deployment, as a Run."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from tracefit.replay.core.progress import tracking
from tracefit.replay.runs import diagnostics
from tracefit.replay.runs.run import (
    METRIC_SCHEMA,
    OK,
    PHASE_SCHEMA,
    PREEMPTION_SCHEMA,
    REQUEST_SCHEMA,
    Run,
    RunInfo,
    Tables,
    conform,
)
from tracefit.replay.simulator.engine.simulation import Ints, Simulation, Traffic
from tracefit.replay.simulator.engine.state import NONE, Records
from tracefit.replay.simulator.fleet import Fleet
from tracefit.replay.simulator.prediction import describe, outside_tested
from tracefit.replay.workload.options import Load
from tracefit.replay.workload.workload import Workload

NEVER_FITS = "never_fits"  # the status of a request that is larger than the whole KV cache
_SHORTEST_SAMPLE_S, _SAMPLES = 0.25, 4000


def simulate(workload: Workload, load: Load, deployment: Fleet, *, token_times: bool = True) -> Run:
    """Run `workload` on `deployment`. The work is done as the run's batches are read."""
    fleet, config = deployment, deployment.replica.scheduler
    workload = workload.prepare(load, fleet.max_model_len)
    traffic = Traffic.of(workload, turns=load.wait_for_turns)
    simulation = Simulation(
        traffic,
        load,
        fleet,
        token_times=token_times,
        keeps_phases=True,
        sample_every_s=_sample_every_s(traffic, load, fleet),
    )
    info = RunInfo(
        source="simulated",
        model=fleet.replica.model.name,
        model_revision=fleet.replica.flags.revision,
        gpu=fleet.replica.gpu.name if fleet.replica.gpu else None,
        gpu_count=fleet.gpu_count,
        replicas=fleet.replicas,
        engine_version=fleet.replica.vllm_version,
        requested_config={**fleet.given, **fleet.replica.line.flags},
        effective_config=fleet.effective_config,
        kv_tokens=fleet.replica.kv_tokens,
        max_model_len=fleet.max_model_len,
        clock="simulated",
        prediction=describe(fleet, int(traffic.prompt.max()), (load.concurrency or 0) // fleet.replicas),
        warnings=[*fleet.warnings],
    )
    room = fleet.room_for(traffic.prompt)
    if (too_large := traffic.measured & (traffic.prompt + traffic.output > room)).any():
        info.warnings.append(
            diagnostics.NEVER_FITS(requests=int(too_large.sum()), room=int(room[too_large].min()) - 1)
        )
    info.warnings += workload.priority_warnings(config.priority_scheduling)
    ids = workload.requests["request_id"].to_numpy()
    return Run(info, workload, load, _batches(simulation, ids, fleet, info))


def _sample_every_s(traffic: Traffic, load: Load, fleet: Fleet) -> float:
    """Often enough to draw, and seldom enough that a long run's samples stay few."""
    if load.concurrency:
        cost = fleet.step_costs()[0]
        span_s = (
            traffic.output.sum() / load.concurrency * (cost.fixed + cost.dense_weights + cost.token) / 1e9
        )
    else:
        span_s = (traffic.arrival_s.max() + traffic.think_s.max()) / load.speed
        span_s += load.gate_timeout_s if load.gate else 0
    return float(
        max(_SHORTEST_SAMPLE_S, np.ceil(span_s / _SAMPLES / _SHORTEST_SAMPLE_S) * _SHORTEST_SAMPLE_S)
    )


def _batches(simulation: Simulation, ids: Ints, fleet: Fleet, info: RunInfo) -> Iterator[Tables]:
    unreported = simulation.times["measured"].copy()
    largest_batch = 0
    with tracking("Simulating", int(unreported.sum())) as task:
        while not simulation.finished:
            simulation.advance()
            done = np.flatnonzero(unreported & simulation.times["done"])
            unreported[done] = False
            task.done += len(done)
            samples = simulation.take_samples()
            preemptions = pl.DataFrame(schema=PREEMPTION_SCHEMA)
            if simulation.finished:
                final = simulation.counters.copy()
                final["t_ns"] = max(
                    simulation.times["last_ns"].max(), simulation.times["sent_ns"].max() + 1000
                )
                samples = np.concatenate(
                    [samples, simulation.fullest[simulation.fullest["used_blocks"] > 0], final]
                )
                preemptions = _preemption_rows(simulation, ids)
            largest_batch = max(largest_batch, int(samples["running"].max(initial=0)))
            requests, metrics = _request_rows(simulation, ids, done), _metric_rows(simulation, samples, fleet)
            yield Tables(requests, metrics, preemptions, _phase_rows(simulation, ids, done))
    if outside := outside_tested(fleet, int(simulation.requests["prompt"].max()), largest_batch):
        info.warnings.append(diagnostics.OUTSIDE_TESTED(conditions=", ".join(outside)))


def _request_rows(simulation: Simulation, ids: Ints, done: Ints) -> pl.DataFrame:
    requests, times = simulation.requests.take(done), simulation.times.take(done)
    columns = {
        "request_id": ids[done],
        "prompt_tokens": requests["prompt"],
        "output_tokens": requests["delivered"],
        "cached_tokens": requests["first_hit"],
        "offloaded_tokens": requests["first_loaded"],
        "replica": times["replica"],
        "late_us": np.zeros(len(done), np.int64),
        **{
            f"{name}_us": times[f"{name}_ns"] // 1000
            for name in ("arrival", "sent", "first", "last", "worst_gap")
        },
    }
    if simulation.keeps_tokens:
        import pyarrow as pa

        columns["token_us"] = pl.Series(pa.LargeListArray.from_arrays(*simulation.take_tokens(done)))
    frame = pl.DataFrame(columns)
    status = pl.Series("status", [NEVER_FITS, OK]).gather(np.minimum(requests["delivered"], 1))
    absent = {"first_us": 1, "last_us": 1, "worst_gap_us": 2}  # below this many tokens
    timed = (
        frame[name].scatter(np.flatnonzero(requests["delivered"] < n), None) for name, n in absent.items()
    )
    return conform(frame.drop(absent).hstack([status, *timed]), REQUEST_SCHEMA)


def _phase_rows(simulation: Simulation, ids: Ints, done: Ints) -> pl.DataFrame:
    served = done[simulation.requests["delivered"][done] > 0]
    spent = {f"{name}_us": ns // 1000 for name, ns in simulation.phases_ns(served).items()}
    return conform(pl.DataFrame({"request_id": ids[served], **spent}), PHASE_SCHEMA)


def _metric_rows(simulation: Simulation, samples: Records, fleet: Fleet) -> pl.DataFrame:
    samples = samples.take(np.argsort(samples["t_ns"], kind="stable"))
    columns = {
        "t_us": samples["t_ns"] // 1000,
        **{name: samples[name] for name in ("replica", "running", "waiting")},
        "kv_usage": simulation.kv_usage(samples),
        **{f"{name}_total": samples[name] for name in ("preemptions", "prefix_queries", "prefix_hits")},
    }
    if fleet.replica.speculation:
        columns |= {f"{name}_total": samples[name] for name in ("draft_tokens", "accepted_tokens")}
    return conform(pl.DataFrame(columns), METRIC_SCHEMA)


def _preemption_rows(simulation: Simulation, ids: Ints) -> pl.DataFrame:
    log = simulation.preemptions
    if not len(log):
        return pl.DataFrame(schema=PREEMPTION_SCHEMA)
    victims = simulation.requests.take(log["request"])
    frame = pl.DataFrame(
        {
            "request_id": ids[log["request"]],
            "t_us": log["t_ns"] // 1000,
            "stall_ns": log["stall_ns"],
            "tokens_at_risk": victims["prompt"] + log["generated"],
            "before": log["recomputed_before"],
            "in_all": victims["recomputed"],
            "row": log["request"],
        }
    ).with_columns(
        stall_us=pl.when(pl.col("stall_ns") != NONE).then(pl.col("stall_ns") // 1000),
        recomputed_tokens=pl.coalesce(pl.col("before").shift(-1).over("row"), "in_all") - pl.col("before"),
        basis=pl.lit("exact"),
    )
    return conform(frame, PREEMPTION_SCHEMA).sort("t_us", maintain_order=True)
