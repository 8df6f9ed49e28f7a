"""Experiment files that put a plan's finalists to the test."""

import json
import math
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from tracefit.analysis.planning.candidates import Candidate, finalists
from tracefit.analysis.planning.demand import span_s
from tracefit.analysis.planning.plan import Plan
from tracefit.analysis.planning.space import Space, vllm_flags
from tracefit.analysis.store import Store
from tracefit.analysis.store.traces import save_trace
from tracefit.replay.errors import InputError
from tracefit.replay.simulator.engine.simulation import Simulation, Traffic
from tracefit.replay.simulator.gpus import gpu_named
from tracefit.replay.traces.trace import Trace
from tracefit.replay.workload.options import Load
from tracefit.replay.workload.select import OUTPUT_WEIGHT

Tables = dict[str, dict[str, Any]]

_TABLES = ("server", "protocol", "budget")
_RENTED: Tables = {"server": {"kind": "runpod"}}
_SPARE_DISK_GB = 60
_START_S = 1800  # to rent, download and load; it sets only the ceiling of the spend


@dataclass(frozen=True)
class Verification:
    """One finalist's experiment."""

    gpu: str
    experiment: str
    file: Path


def read_server(path: Path | None, space: Space) -> Tables:
    """Where finalists are measured: the `[server]`, `[protocol]` and `[budget]` of an experiment file."""
    if path is None:
        return _RENTED
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(
            f"Cannot read {path}: {error}. It is TOML with an experiment's [server] table."
        ) from None
    tables = {name: table for name, table in tables.items() if name in _TABLES}
    if "server" not in tables or not all(isinstance(table, dict) for table in tables.values()):
        raise InputError(f"{path} has no [server] table. Write one as in an experiment file.")
    server = tables["server"]
    if "gpu_fallbacks" in server:
        raise InputError(f"A finalist is verified on its own GPU. Drop gpu_fallbacks from {path}.")
    if "gpu" in server:
        server["gpu"] = gpu_named(str(server["gpu"]), {gpu.name: gpu for gpu in space.gpus}).name
    elif server.get("kind") in ("url", "local", "ssh") and len(space.gpus) > 1:
        raise InputError(f'Say which GPU that machine has, as in gpu = "H100-SXM" under [server] in {path}.')
    if not isinstance(server.get("flags", {}), dict) or not isinstance(
        tables.get("budget", {}).get("max_usd", 1), int | float
    ):
        raise InputError(f"In {path}, flags must be a table and max_usd a number.")
    # The files are written elsewhere, so what lies beside this one gets its full path.
    for key in ("calibration", "gpu_file", "ssh_config"):
        if key in server:
            server[key] = str(path.absolute().parent / Path(str(server[key])).expanduser())
    if isinstance(command := server.get("command"), list) and command and "/" in str(command[0]):
        command[0] = str(path.absolute().parent / command[0])
    return tables


def write_verifications(
    store: Store, plan: Plan, folder: Path, tables: Tables, count: int
) -> list[Verification]:
    """One file for each finalist, since each has hardware and a share of the traffic of its own."""
    gpu = tables["server"].get("gpu")
    chosen = finalists([each for each in plan.candidates if gpu in (None, each.gpu.name)], count)
    written = []
    for number, finalist in enumerate(chosen, 1):
        setup = re.sub(
            r"[^a-z0-9]+", "-", f"{finalist.gpu.name} tp{finalist.deployment.tensor_parallel}".lower()
        )
        name = f"{plan.plan_id}-{number}-{setup}"
        content = _experiment(plan, finalist, _save_share(store, plan, finalist, name), tables, len(chosen))
        file = folder / f"{name}.toml"
        folder.mkdir(parents=True, exist_ok=True)
        head = (
            f"# One replica of finalist {number}, with the requests of the busiest one in the simulated "
            "fleet.\n"
        )
        file.write_text(
            f"{head}name = {_toml(name)}\n{''.join(map(_table, content.items()))}", encoding="utf-8"
        )
        written.append(Verification(finalist.gpu.name, name, file))
    return written


def _save_share(store: Store, plan: Plan, finalist: Candidate, name: str) -> dict[str, Any]:
    """Store the busiest replica's requests as a trace, and give the `[workload]` that replays them."""
    demand = plan.problem.demand
    traffic, replicas = Traffic.of(demand.peak), finalist.sizing.replicas or finalist.sizing.replicas_expected
    simulation = Simulation(
        traffic, Load(speed=demand.growth), finalist.deployment.with_flags(replicas=replicas)
    )
    simulation.advance()
    routed = simulation.times["replica"]
    work = np.bincount(routed, (traffic.prompt + OUTPUT_WEIGHT * traffic.output) * traffic.measured)
    rows = demand.peak.requests.filter(pl.Series(routed == work.argmax()))
    # Their logged latencies and cache hits were those of another fleet.
    kept = rows.select("arrival_s", "prompt_tokens", "output_tokens", "tenant", "hash_ids")
    save_trace(store, Trace.from_frame(name, kept, demand.peak.hash_block_size))
    section: dict[str, Any] = {"trace": name, "speed": demand.growth}
    if not demand.peak.hash_block_size:
        section["prefix_reuse"] = 0
    if lead_in := int(rows["lead_in"].sum()):
        start_s = rows["arrival_s"][lead_in - 1 : lead_in + 1].to_numpy().mean() - rows["arrival_s"][0]
        length_s = math.ceil(rows["arrival_s"][-1] - rows["arrival_s"][0])
        section |= {"window": f"{start_s:.6f}s:{length_s}s", "lead_in": f"{length_s}s"}
    return section


def _experiment(
    plan: Plan, finalist: Candidate, workload: dict[str, Any], tables: Tables, shares: int
) -> Tables:
    demand, deployment = plan.problem.demand, finalist.deployment
    price = round((finalist.gpu.price_per_hour or 0) * deployment.tensor_parallel, 4)
    server = {"model": deployment.model.serve_as} | tables["server"]
    server |= {"gpu": finalist.gpu.name, "gpu_count": deployment.tensor_parallel}
    if server.get("kind") != "runpod":  # a rented machine says what it costs
        server.setdefault("price_per_hour", price)
    else:
        checkpoint_gb = deployment.model.weight_bytes(deployment.model.checkpoint_format) / 1e9
        server.setdefault("disk_gb", math.ceil(checkpoint_gb) + _SPARE_DISK_GB)
    seconds = (span_s(demand.peak) - demand.peak.requests["arrival_s"][0]) / demand.growth
    ceiling = math.ceil(1.5 * price * (seconds + _START_S) / 3600)
    budget = dict(tables.get("budget", {"max_usd": ceiling * shares} if tables is _RENTED else {}))
    if "max_usd" in budget:
        budget["max_usd"] = math.floor(budget["max_usd"] / shares * 100) / 100
    return {
        "workload": workload,
        "server": server,
        "configs.finalist": vllm_flags(deployment),
        "protocol": {"rounds": 1} | tables.get("protocol", {}),
        "slo": plan.problem.question.slo.model_dump(exclude_none=True),
        **({"budget": budget} if budget else {}),
    }


def _table(item: tuple[str, Mapping[str, Any]]) -> str:
    return f"\n[{item[0]}]\n" + "".join(f"{_pair(key, value)}\n" for key, value in item[1].items())


def _pair(key: str, value: Any) -> str:
    return f"{key if re.fullmatch(r'[A-Za-z0-9_-]+', key) else _toml(key)} = {_toml(value)}"


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(_pair(key, item) for key, item in value.items())} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    return json.dumps(value, ensure_ascii=False, default=str).replace("\x7f", "\\u007f")
