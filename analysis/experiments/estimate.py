"""What an experiment will send, and how long and how much it is likely to take."""

import math
from dataclasses import dataclass

import polars as pl

from tracefit.analysis.experiments.schedule import Cell, Experiment, Position, hardware_of
from tracefit.replay.live import WARM_UP_OUTPUT_TOKENS
from tracefit.replay.servers.config import Config
from tracefit.replay.servers.providers import PROVIDERS
from tracefit.replay.servers.providers.catalogue import built_in_name
from tracefit.replay.simulator.gpus import find_gpu

# A rough server, for when nothing has been measured: a mid-sized model on a current GPU.
_STEP_S = 0.02
_PROMPT_TOKENS_A_SECOND = 10_000
_START_S = {"url": 60.0, "emulator": 3.0, "simulator": 0.0}
_MODEL_START_S = 120.0
BOOT_S = 300.0  # of a rented machine, most of it to pull the image
# A search makes at most 3 probes downwards or about 10 upwards, and then halves its bracket.
_MOST_STEPS = 14


@dataclass(frozen=True)
class Estimate:
    """Requests and tokens are ceilings; time and spend are guesses on the stated assumption."""

    order: list[str]
    cells: list[str]
    requests: int
    prompt_tokens: int
    output_tokens: int
    seconds: float
    usd: float | None
    assumption: str


def estimate(experiment: Experiment, positions: list[Position] | None = None) -> Estimate:
    """For all positions, or only these. It sends nothing."""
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
    renting = ""
    if experiment.file.server.kind in PROVIDERS:
        machines = {hardware_of(position.config): position.config for position in positions}.values()
        seconds += [BOOT_S] * len(machines)
        prices = [_rough_price(config) for config in (*(p.config for p in positions), *machines)]
        renting = f"a machine boots in {BOOT_S:g} s and costs price_per_hour or an example price, "
    free = experiment.file.server.kind in ("emulator", "simulator")
    return Estimate(
        order=[str(position.config.name) for position in positions],
        cells=[f"{cell.workload.label} at {cell.load.label}" for cell in experiment.cells],
        requests=len(positions) * (passes * sent.height * (1 + primed) + warmups),
        prompt_tokens=len(positions)
        * (passes * prompt * (1 + primed) + warmups * max(sent["prompt_tokens"])),
        output_tokens=len(positions)
        * (passes * (output + primed * sent.height) + warmups * WARM_UP_OUTPUT_TOKENS),
        seconds=sum(seconds),
        usd=0.0
        if free
        else sum(s * (p or 0) / 3600 for s, p in zip(seconds, prices, strict=True))
        if all(prices)
        else None,
        assumption=(
            "the simulator needs no server"
            if experiment.simulated
            else (
                f"{renting}a start takes {_start_s(experiment):g} s, a step {_STEP_S * 1000:g} ms, and "
                f"{_PROMPT_TOKENS_A_SECOND:,} prompt tokens 1 s"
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


def _start_s(experiment: Experiment) -> float:
    kind = experiment.file.server.kind
    if kind == "url" and not any(config.switch_command for config in experiment.configs):
        return _START_S[kind] * (len({config.url for config in experiment.configs}) < len(experiment.configs))
    return _START_S.get(kind, _MODEL_START_S)


def position_seconds(experiment: Experiment, config: Config) -> float:
    """The likely length of one position of `config`."""
    if experiment.simulated:
        return float(len(experiment.cells) * (8 if experiment.at_capacity else 1))
    # The probes at 1, 2, 4, ... times the speed take twice the first, and each later one under half of it.
    probes = 2 + _halvings(experiment) / 2 if experiment.at_capacity else 1
    return _start_s(experiment) + probes * sum(_cell_seconds(cell, config) for cell in experiment.cells)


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
