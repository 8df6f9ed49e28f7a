"""An experiment ready to run: its configs, cells and positions, and what they are likely to take."""

import hashlib
import json
import logging
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from tracefit.analysis.comparison.eligibility import HARDWARE
from tracefit.analysis.comparison.estimates import COST
from tracefit.analysis.experiments.configs import backend_of, configs_of, varied
from tracefit.analysis.experiments.file import ExperimentFile, WorkloadSection, read_experiment
from tracefit.analysis.experiments.replay import served_at
from tracefit.analysis.store import Store
from tracefit.analysis.store.loading import load_workload
from tracefit.analysis.store.traces import resolve_version
from tracefit.analysis.traffic.fit import fit_trace, load_to_fit
from tracefit.analysis.whatif.capacity import with_lead_in
from tracefit.replay.backends.backend import Backend
from tracefit.replay.core.errors import InputError, TracefitError
from tracefit.replay.core.prices import usd
from tracefit.replay.deployment.gpus import built_in_name, find_gpu
from tracefit.replay.rental.provider import BOOT_S
from tracefit.replay.runs.journal import check_processes
from tracefit.replay.servers.config import Config
from tracefit.replay.servers.live import WARM_UP_OUTPUT_TOKENS
from tracefit.replay.workload.options import Load, Selection
from tracefit.replay.workload.select import select
from tracefit.replay.workload.synth import parse_shape, shape_trace
from tracefit.replay.workload.workload import Served, Workload

log = logging.getLogger(__name__)

_SHAPE_REQUESTS_A_SLOT = 5
_SHAPE_REQUESTS = 200
# A rough server, for when nothing has been measured: a mid-sized model on a current GPU.
_STEP_S = 0.02
_PROMPT_TOKENS_A_SECOND = 10_000
NOISE_PCT = 1.0  # between positions of one config, on a quiet machine
# A search makes at most 3 probes downwards or about 10 upwards, and then halves its bracket.
_MOST_STEPS = 14


@dataclass(frozen=True)
class Cell:
    """What every config is measured on."""

    workload: Workload
    load: Load


@dataclass(frozen=True)
class Position:
    """One start of one config, on which every cell is run."""

    number: int  # from 1, in time order
    round: int  # from 0
    config: Config


class Resumed(NamedTuple):
    """What the store records of an execution that is to go on."""

    execution: int
    digest: str
    as_of: datetime | None
    trace_source: str | None
    trace: str | None
    trace_version: int | None


@dataclass(frozen=True)
class Experiment:
    file: ExperimentFile
    backend: Backend[Any]
    configs: list[Config]
    cells: list[Cell]
    traffic: Workload | None  # the chosen requests of the user's trace
    as_of: datetime  # what its relative times count back from

    @property
    def simulated(self) -> bool:
        return self.backend.source == "simulated"

    @property
    def compares_hardware(self) -> bool:
        return bool(HARDWARE & set(varied(self.configs)))

    @property
    def at_capacity(self) -> bool:
        """Whether each cell is a capacity search. Only the cost at capacity can weigh different hardware."""
        timed = all(not cell.load.concurrency for cell in self.cells)
        return self.file.protocol.capacity or (self.compares_hardware and timed)

    def positions(self) -> list[Position]:
        """The starts in order. A simulation needs one round, and hardware is used one kind at a time."""
        rounds = 1 if self.simulated else self.file.protocol.rounds
        order = [
            (number, self.configs[i])
            for number in range(rounds)
            for i in round_order(len(self.configs), number)
        ]
        if self.compares_hardware:
            kinds = [config.hardware for config in self.configs]
            order.sort(key=lambda each: kinds.index(each[1].hardware))
        return [Position(number, *each) for number, each in enumerate(order, 1)]

    def cells_at(self, position: Position) -> list[Cell]:
        """Every other round runs the cells backwards, so that drift favours none of them."""
        return self.cells[:: -1 if position.round % 2 else 1]

    def digest(self) -> str:
        """A digest of what is measured. Rounds, time-outs and the budget may change on a resume."""
        protocol = self.file.protocol.model_dump(include={"blocks", "cache", "capacity", "warmup"})
        configs = [
            (c.name, c.model, c.flags, c.engine.name, c.engine.api, c.gpu, c.gpu_count, c.image)
            for c in self.configs
        ]
        cells = [(cell.workload.digest(), cell.load.label) for cell in self.cells]
        cells += [(self.file.workload.prompts, "")] if self.file.workload.prompts else []
        slo = self.file.slo.digest_text if self.file.slo else "None"
        text = json.dumps([self.file.server.kind, protocol, configs, cells, slo], default=str)
        return hashlib.sha256(text.encode()).hexdigest()[:16]


def round_order(configs: int, number: int) -> list[int]:
    """Two configs alternate. More run forwards and then backwards, from a start that moves on each time."""
    if configs <= 2:
        return list(range(configs))
    order = [(i + number // 2) % configs for i in range(configs)]
    return order[::-1] if number % 2 else order


def blocks_of(workload: Workload, count: int) -> Iterator[Workload]:
    """`count` runs of consecutive requests. The lead-in goes with the first."""
    lead_in = workload.requests.height - workload.measured.height
    edges = [0, *(lead_in + np.linspace(0, workload.measured.height, count + 1)[1:].round().astype(int))]
    for index in range(count):
        rows = workload.requests[int(edges[index]) : int(edges[index + 1])]
        if index == 0:
            yield replace(workload, requests=rows)
        elif rows.height:
            rows = rows.with_columns(pl.col("arrival_s") - pl.col("arrival_s").first())
            yield replace(workload, requests=rows, skipped=0, clipped=0)


def load_experiment(
    path: Path, store: Store, now: datetime | None = None, resumed: Resumed | None = None
) -> Experiment:
    """Read the file and its trace, and refuse whatever can be refused before a server starts.

    For a `resumed` execution the requests are chosen as they were then, however the trace has grown since.
    """
    now = (resumed and resumed.as_of) or now or datetime.now(UTC)
    file, folder = read_experiment(path), path.absolute().parent
    backend = backend_of(file, folder)
    configs, section = configs_of(file, backend), file.workload
    traffic = stored = None
    if resumed and resumed.trace and resumed.trace_source == section.trace:
        stored = resumed.trace, resumed.trace_version
    elif section.trace:
        beside = folder / Path(section.trace).expanduser()
        is_path = beside.exists() or (
            any(mark in section.trace for mark in "/*") and "://" not in section.trace
        )
        stored = resolve_version(store, beside if is_path else section.trace)
    if stored:
        traffic = load_workload(store, *stored, section.selection(), now=now)
        if traffic.undecided_models:
            served = served_by(backend, configs[0])
            traffic = load_workload(store, *stored, section.selection(), now=now, served=served)
    cells = [
        Cell(_shape(section, shape, load), load)
        for shape in dict.fromkeys(section.shapes)
        for load in section.loads()
    ]
    if traffic and not (section.shapes and section.overlay_only):
        cells += [Cell(traffic, load) for load in section.loads()]
    experiment = Experiment(file, backend, configs, cells, traffic, now)
    if experiment.at_capacity:
        _check_capacity(experiment)
        experiment = replace(
            experiment, cells=[Cell(with_lead_in(cell.workload), cell.load) for cell in cells]
        )
    _check(experiment)
    return experiment


def served_by(backend: Backend[Any], baseline: Config) -> Served:
    """The names of the baseline's model, which decide the logged requests that all configs get."""
    with suppress(TracefitError):  # the file's own names may do, and otherwise the choice is refused
        if endpoint := backend.running(baseline):
            return served_at(endpoint, baseline)
    return Served.of(baseline.line.model, flags=baseline.flags)


def _shape(section: WorkloadSection, shape: str, load: Load) -> Workload:
    given = section.requests or (None if section.trace else section.limit)
    count = given or _SHAPE_REQUESTS_A_SLOT * (load.concurrency or 0) or _SHAPE_REQUESTS
    trace = shape_trace(
        shape, count, spread=section.spread, rate=section.rate, arrivals=section.arrivals, seed=section.seed
    )
    workload = select(trace, Selection(seed=section.seed, prefix_reuse=section.prefix_reuse or 0))
    return replace(workload, label=shape)


def _check_capacity(experiment: Experiment) -> None:
    file = experiment.file
    why = "capacity = true" if file.protocol.capacity else "Comparing hardware, which is done at capacity,"
    if file.slo is None:
        raise InputError(f"{why} needs an [slo] with ttft_ms, tpot_ms or both.")
    if file.workload.concurrency or len(file.workload.loads()) > 1 or file.protocol.blocks > 1:
        raise InputError(
            f"{why} searches over speed by itself. Drop concurrency, blocks, and lists of speeds or gates."
        )


def _check(experiment: Experiment) -> None:
    file = experiment.file
    if (
        file.protocol.metric == COST
        and not all(config.price_per_hour for config in experiment.configs)
        and not experiment.backend.states_prices
    ):
        raise InputError(f"metric = {COST} needs price_per_hour under [server].")
    if (prompts := experiment.configs[0].prompts) and not prompts.is_file():
        raise InputError(f"There is no file {prompts}. Correct prompts under [workload].")
    for cell in experiment.cells:
        check_processes(cell.load, file.protocol.processes)
        if cell.workload.measured.height < file.protocol.blocks:
            raise InputError(
                f"{cell.workload.measured.height} requests cannot fill {file.protocol.blocks} blocks. "
                "Lower blocks."
            )
        for limit in {config.flags.get("max_model_len") for config in experiment.configs}:
            cell.workload.prepare(cell.load, limit if isinstance(limit, int) and limit > 0 else None)


def fit_traffic(store: Store, experiment: Experiment) -> None:
    """Store a profile of the experiment's whole period, of which it may replay only a window."""
    if not (traffic := experiment.traffic):
        return
    section = experiment.file.workload
    try:
        period = load_to_fit(
            store, traffic.trace, traffic.trace_version, section.since, section.until, experiment.as_of
        )
        row = fit_trace(store, period).row
    except InputError as error:  # the replay needs no profile
        log.warning("%s was not fitted. %s", traffic.trace, error)
        return
    log.info(
        f"Fitted {traffic.trace}: {row['requests']:,} requests, with a median prompt of "
        f"{row['prompt_p50']:,.0f} tokens and a median output of {row['output_p50']:,.0f}."
    )


def shape_shares(experiment: Experiment) -> pl.DataFrame:
    """Each plain shape, with the share of the user's requests that lie nearest to it in log lengths."""
    names = [shape for shape in dict.fromkeys(experiment.file.workload.shapes) if "," not in shape]
    lengths = np.array([parse_shape(name) for name in names], dtype=np.int64).reshape(-1, 2)
    shapes = pl.DataFrame({"shape": names, "prompt_tokens": lengths[:, 0], "output_tokens": lengths[:, 1]})
    if experiment.traffic is None or not names:
        return shapes
    real = np.log(experiment.traffic.measured.select("prompt_tokens", "output_tokens").to_numpy())
    nearest = np.array([((real - centre) ** 2).sum(axis=1) for centre in np.log(lengths)]).argmin(axis=0)
    return shapes.with_columns(traffic_share=np.bincount(nearest, minlength=len(names)) / len(real))


@dataclass(frozen=True)
class Forecast:
    """Requests and tokens are ceilings; time and spend are guesses on the stated assumption."""

    order: list[str]
    cells: list[str]
    requests: int
    prompt_tokens: int
    output_tokens: int
    seconds: float
    usd: float | None
    detectable_pct: float | None
    assumption: str


def estimate(experiment: Experiment, positions: list[Position] | None = None) -> Forecast:
    """Estimate all positions, or only those given, without sending anything."""
    positions = experiment.positions() if positions is None else positions
    protocol = experiment.file.protocol
    passes = _MOST_STEPS + _halvings(experiment) if experiment.at_capacity else 1
    sent = pl.concat(
        cell.workload.requests.select("prompt_tokens", "output_tokens") for cell in experiment.cells
    )
    prompt, output = sent.cast(pl.Int64).sum().row(0)
    primed = int(protocol.cache == "warm")
    warmups = 0 if experiment.simulated else protocol.warmup
    seconds = [position_seconds(experiment, position.config) for position in positions]
    prices = [position.config.price_per_hour for position in positions]
    backend, renting = experiment.backend, ""
    if backend.rents:
        machines = {position.config.hardware: position.config for position in positions}.values()
        seconds += [BOOT_S] * len(machines)
        prices = [_rough_price(config) for config in (*(p.config for p in positions), *machines)]
        renting = f"a machine boots in {BOOT_S:g} s and costs price_per_hour or an example price, "
    spend = sum(usd(p or 0, s) for s, p in zip(seconds, prices, strict=True)) if all(prices) else None
    return Forecast(
        order=[str(position.config.name) for position in positions],
        cells=[f"{cell.workload.label} at {cell.load.label}" for cell in experiment.cells],
        requests=len(positions) * (passes * sent.height * (1 + primed) + warmups),
        prompt_tokens=len(positions)
        * (passes * prompt * (1 + primed) + warmups * max(sent["prompt_tokens"])),
        output_tokens=len(positions)
        * (passes * (output + primed * sent.height) + warmups * WARM_UP_OUTPUT_TOKENS),
        seconds=sum(seconds),
        usd=spend if backend.source == "measured" else 0.0,
        detectable_pct=detectable_pct(experiment),
        assumption=(
            "the simulator needs no server"
            if experiment.simulated
            else (
                f"{renting}a start takes {backend.start_s(experiment.configs):g} s, a step "
                f"{_STEP_S * 1000:g} ms, and {_PROMPT_TOKENS_A_SECOND:,} prompt tokens 1 s"
            )
        ),
    )


def _rough_price(config: Config) -> float | None:
    """Without asking the provider."""
    name = built_in_name(str(config.gpu))
    example = name and find_gpu(name).price_per_hour
    return config.price_per_hour or (example * (config.gpu_count or 1) if example else None)


def _halvings(experiment: Experiment) -> int:
    return math.ceil(math.log2(math.log(2) / math.log1p(experiment.file.protocol.capacity_tolerance)))


def detectable_pct(experiment: Experiment, noise_pct: float = NOISE_PCT) -> float | None:
    """The change that the rounds show four times in five, under the verdict's own regression and interval.

    None where nothing is compared, or no interval can be had.
    """
    from scipy.special import nctdtrinc, stdtrit

    from tracefit.analysis.comparison.estimates import ALPHA

    order, others = [each.config for each in experiment.positions()], experiment.configs[1:]
    drift = [] if experiment.compares_hardware else [range(len(order))]
    design = np.column_stack(
        [np.ones(len(order)), *([each.name == other.name for each in order] for other in others), *drift]
    )
    freedom = len(order) - design.shape[1]
    if not others or freedom < 1 or experiment.simulated:
        return None
    critical = stdtrit(freedom, 1 - ALPHA / (len(others) * len(experiment.cells)) / 2)
    spread = math.sqrt(np.linalg.inv(design.T @ design).diagonal()[1 : len(others) + 1].max())
    resolution = math.log1p(experiment.file.protocol.capacity_tolerance) * experiment.at_capacity
    return 100 * math.expm1(float(nctdtrinc(freedom, 0.2, critical)) * spread * noise_pct / 100 + resolution)


def power_of(experiment: Experiment) -> str:
    """`detectable_pct` in words."""
    rounds, change = experiment.file.protocol.rounds, detectable_pct(experiment)
    if experiment.simulated:
        return "A simulation has no noise, so one round is enough."
    if len(experiment.configs) < 2:
        return "There is only one config, so nothing is compared."
    if change is None:
        return "One round cannot tell a change from noise. Set rounds to 3."
    advice = " Two rounds find almost nothing: set rounds to 3." if rounds == 2 else ""
    return (
        f"{rounds} rounds detect a change of {change:.1f}% four times in five, if positions vary by "
        f"{NOISE_PCT:g}%.{advice}"
    )


def position_seconds(experiment: Experiment, config: Config) -> float:
    """The likely length of one position of `config`."""
    if experiment.simulated:
        return float(len(experiment.cells) * (8 if experiment.at_capacity else 1))
    # The probes at 1, 2, 4, ... times the speed take twice the first, and each later one under half of it.
    probes = 2 + _halvings(experiment) / 2 if experiment.at_capacity else 1
    return experiment.backend.start_s(experiment.configs) + probes * sum(
        _cell_seconds(cell, config) for cell in experiment.cells
    )


def _cell_seconds(cell: Cell, config: Config) -> float:
    requests, load = cell.workload.requests, cell.load
    prompt, output = requests.select("prompt_tokens", "output_tokens").cast(pl.Int64).sum().row(0)
    limits = (load.concurrency, load.max_in_flight, load.gate, config.flags.get("max_num_seqs"), 256)
    batch = min(limit for limit in limits if isinstance(limit, int) and limit > 0)
    longest_s = max(requests["output_tokens"]) * _STEP_S
    busy_s = max(output / batch * _STEP_S, longest_s) + prompt / _PROMPT_TOKENS_A_SECOND
    if load.concurrency:
        return float(busy_s)
    return float(max(busy_s, (requests["arrival_s"][-1] - requests["arrival_s"][0]) / load.speed + longest_s))
