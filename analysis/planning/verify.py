"""Putting a plan's finalists to the test: their experiment files, running them, and calibrating on them."""

import logging
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import tomli_w
from pydantic import ValidationError

from tracefit.analysis.calibration.calibrate import fit_cases
from tracefit.analysis.calibration.cases import Case, save_predictions
from tracefit.analysis.calibration.records import cases_of
from tracefit.analysis.experiments import run as experiments
from tracefit.analysis.experiments.configs import for_an_experiment
from tracefit.analysis.experiments.file import ServerSection, read_server_file
from tracefit.analysis.experiments.schedule import load_experiment
from tracefit.analysis.jobs.requests import ServerDescription
from tracefit.analysis.metrics.attainment import under_slo
from tracefit.analysis.planning.search import finalists
from tracefit.analysis.planning.space import Problem, Space
from tracefit.analysis.store import Store
from tracefit.analysis.store.traces import save_trace
from tracefit.analysis.whatif.demand import span_s
from tracefit.analysis.whatif.runner import run
from tracefit.analysis.whatif.sizing import Candidate
from tracefit.replay.backends import backends
from tracefit.replay.backends.backend import Backend
from tracefit.replay.core.errors import InputError, RunError
from tracefit.replay.core.options import explain
from tracefit.replay.core.prices import usd
from tracefit.replay.deployment.gpus import gpu_named
from tracefit.replay.simulator.engine.simulation import Traffic
from tracefit.replay.traces.trace import Trace
from tracefit.replay.workload.options import Load, Selection
from tracefit.replay.workload.select import OUTPUT_WEIGHT

log = logging.getLogger(__name__)

Tables = dict[str, dict[str, Any]]

# The keys of [server] that are copied, beside numbers. A command, a URL or a header stays in the user's file.
_COPIED = (
    "kind", "model", "revision", "engine", "gpu", "host", "image", "python", "api_key", "hf_token",
    "provider_key", "calibration", "gpu_file", "ssh_config",
)  # fmt: skip
_RENTED: Tables = {"server": {"kind": "runpod"}}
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
    tables = read_server_file(path)
    server = tables["server"]
    if "gpu_fallbacks" in server:
        raise InputError(f"A finalist is verified on its own GPU. Drop gpu_fallbacks from {path}.")
    backend = _backend(server, path.absolute().parent)
    if "gpu" in server:
        server["gpu"] = gpu_named(str(server["gpu"]), {gpu.name: gpu for gpu in space.gpus}).name
    elif backend.source == "measured" and not backend.rents and len(space.gpus) > 1:
        raise InputError(f'Say which GPU that machine has, as in gpu = "H100-SXM" under [server] in {path}.')
    if not isinstance(tables.get("budget", {}).get("max_usd", 1), int | float):
        raise InputError(f"In {path}, max_usd must be a number.")
    return tables | {"source": {"file": str(path.absolute())}}


def _backend(server: dict[str, Any], folder: Path) -> Backend[Any]:
    try:
        keys = ServerSection(**server)
    except ValidationError as error:
        raise InputError(f"Under [server], {explain(error)}.") from None
    return backends()[keys.kind](keys, folder)


def write_experiments(
    store: Store,
    plan_id: str,
    problem: Problem,
    ranked: Sequence[Candidate],
    folder: Path,
    tables: Tables,
    count: int,
) -> list[Verification]:
    """One file for each finalist, since each has hardware and a share of the traffic of its own."""
    gpu, backend = tables["server"].get("gpu"), _backend(tables["server"], folder)
    candidates = [each for each in ranked if gpu in (None, each.gpu.name)]
    for name in sorted({each.gpu.name for each in finalists(candidates, count)} & set(backend.lacks_gpus)):
        log.warning(
            "%s has no %s, so that finalist is passed over. Name a host in --server.", backend.kind, name
        )
    chosen = finalists([each for each in candidates if each.gpu.name not in backend.lacks_gpus], count)
    written = []
    for number, finalist in enumerate(chosen, 1):
        setup = _slug(f"{finalist.gpu.name} tp{finalist.fleet.replica.parallel.tensor}")
        name = f"{plan_id}-{number}-{setup}"
        content = _experiment(
            problem, finalist, _save_share(store, problem, finalist, name), tables, backend, len(chosen)
        )
        file = folder / f"{name}.toml"
        folder.mkdir(parents=True, exist_ok=True)
        head = (
            f"# One replica of finalist {number}, with the requests of the busiest one in the simulated "
            "fleet.\n"
        )
        file.write_text(head + tomli_w.dumps({"name": name} | content), encoding="utf-8")
        written.append(Verification(finalist.gpu.name, name, file))
    return written


def _save_share(store: Store, problem: Problem, finalist: Candidate, name: str) -> dict[str, Any]:
    """Store the busiest replica's requests as a trace, and give the `[workload]` that replays them."""
    demand = problem.demand
    traffic, replicas = (
        Traffic.of(under_slo(demand.peak, problem.slo)),
        finalist.sizing.replicas or finalist.sizing.replicas_expected,
    )
    simulation = run(traffic, finalist.fleet.with_flags(replicas=replicas), Load(speed=demand.speed))
    routed = simulation.times["replica"]
    work = np.bincount(routed, (traffic.prompt + OUTPUT_WEIGHT * traffic.output) * traffic.measured)
    rows = demand.peak.requests.filter(pl.Series(routed == work.argmax()))
    # Their logged latencies and cache hits were those of another fleet.
    kept = rows.select("arrival_s", "prompt_tokens", "output_tokens", "tenant", "hash_ids")
    save_trace(store, Trace.from_frame(name, kept, demand.peak.hash_block_size))
    section: dict[str, Any] = {"trace": name, "speed": demand.speed}
    if not demand.peak.hash_block_size:
        section["prefix_reuse"] = 0
    if lead_in := int(rows["lead_in"].sum()):
        start_s = rows["arrival_s"][lead_in - 1 : lead_in + 1].to_numpy().mean() - rows["arrival_s"][0]
        length_s = math.ceil(rows["arrival_s"][-1] - rows["arrival_s"][0])
        section |= {"window": f"{start_s:.6f}s:{length_s}s", "lead_in": f"{length_s}s"}
    return section


def _experiment(
    problem: Problem,
    finalist: Candidate,
    workload: dict[str, Any],
    tables: Tables,
    backend: Backend[Any],
    shares: int,
) -> dict[str, Any]:
    demand, fleet = problem.demand, finalist.fleet
    price = round((finalist.gpu.price_per_hour or 0) * fleet.replica.parallel.gpus, 4)
    server = {"model": fleet.replica.model.serve_as} | tables["server"]
    server |= {"gpu": finalist.gpu.name, "gpu_count": fleet.replica.parallel.gpus}
    if not (backend.rents and backend.states_prices):  # such a machine says what it costs
        server.setdefault("price_per_hour", price)
    server = backend.for_a_plan(fleet.replica.model.weight_bytes / 1e9) | server
    seconds = (span_s(demand.peak) - demand.peak.requests["arrival_s"][0]) / demand.speed
    ceiling = math.ceil(1.5 * usd(price, seconds + _START_S))
    budget = dict(tables.get("budget", {"max_usd": ceiling * shares} if tables is _RENTED else {}))
    if "max_usd" in budget:
        budget["max_usd"] = math.floor(budget["max_usd"] / shares * 100) / 100
    line = for_an_experiment(fleet.replica.serve_line)
    copied = {key: value for key, value in server.items() if key in _COPIED or isinstance(value, int | float)}
    return {
        **({"server_file": tables["source"]["file"]} if copied != server else {}),
        "workload": workload,
        "server": copied,
        "configs": {"finalist": dict(line.flags) | ({"env": dict(line.env)} if line.env else {})},
        "protocol": {"rounds": 1} | tables.get("protocol", {}),
        "slo": problem.slo.model_dump(mode="json", by_alias=True, exclude_none=True),
        **({"budget": budget} if budget else {}),
    }


def run_experiment(store: Store, file: Path) -> None:
    if problem := experiments.run(store, file).problem:
        raise RunError(problem)


def measure(
    store: Store,
    plan_id: str,
    problem: Problem,
    files: Sequence[Verification],
    run_file: Callable[[Store, Path], None],
) -> list[list[Case]]:
    """The runs that ended well, by GPU. One finalist that cannot be had does not waste the others."""
    if not files:
        raise RunError(
            f"No candidate comes near the SLO, so there is nothing to measure. See the plan {plan_id}."
        )
    for each in files:  # before anything is spent
        experiment = load_experiment(each.file, store)
        experiment.backend.check_this_machine(experiment.configs)
    question, measured = problem.question, dict[str, list[Case]]()
    for each in files:
        try:
            run_file(store, each.file.absolute())
            described = ServerDescription(
                model=question.model or problem.space.model.serve_as,
                gpu=each.gpu,
                gpu_file=question.gpu_file,
            )
            cases = cases_of(store, each.experiment, described, Selection())
        except (InputError, RunError) as error:
            log.warning("%s gave nothing to calibrate on: %s", each.experiment, error)
        else:
            measured.setdefault(each.gpu, []).extend(cases)
    if not measured:
        raise RunError(
            f"No finalist was measured, for the reasons above. The plan {plan_id} is stored, unverified."
        )
    return [*measured.values()]


def calibrate_on(store: Store, plan_id: str, problem: Problem, cases: list[Case], folder: Path) -> Path:
    result = fit_cases(cases)
    gpu = cases[0].fleet.replica.gpu
    assert gpu
    for warning in result.warnings:
        log.warning("%s: %s", gpu.name, warning)
    path = folder / f"{_slug(f'{plan_id} {gpu.name}')}.json"
    result.calibration.write(path)
    space = problem.space
    save_predictions(store, cases, result.calibration, space.fleet(gpu).replica.calibration)
    return path


def _slug(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", name.lower())
