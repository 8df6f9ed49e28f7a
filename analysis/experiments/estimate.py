"""What an experiment will send, and how long and how much it is likely to take."""

import math
from dataclasses import dataclass

import numpy as np
import polars as pl

from tracefit.analysis.experiments.schedule import Cell, Experiment, Position
from tracefit.replay.core.prices import usd
from tracefit.replay.deployment.gpus import built_in_name, find_gpu
from tracefit.replay.rental.provider import BOOT_S
from tracefit.replay.servers.config import Config
from tracefit.replay.servers.live import WARM_UP_OUTPUT_TOKENS

# A rough server, for when nothing has been measured: a mid-sized model on a current GPU.
_STEP_S = 0.02
_PROMPT_TOKENS_A_SECOND = 10_000
NOISE_PCT = 1.0  # between positions of one config, on a quiet machine
# A search makes at most 3 probes downwards or about 10 upwards, and then halves its bracket.
_MOST_STEPS = 14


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
