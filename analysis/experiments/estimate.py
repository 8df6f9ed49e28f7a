"""What an experiment will send, and how long and how much it is likely to take."""

import math
from dataclasses import dataclass

import polars as pl

from tracefit.analysis.experiments.schedule import Cell, Experiment, Position
from tracefit.replay.live import WARM_UP_OUTPUT_TOKENS
from tracefit.replay.servers.config import Config

# A rough server, for when nothing has been measured: a mid-sized model on a current GPU.
_STEP_S = 0.02
_PROMPT_TOKENS_A_SECOND = 10_000
_START_S = {"url": 60.0, "emulator": 3.0, "simulator": 0.0}
_MODEL_START_S = 120.0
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
    halvings = math.ceil(math.log2(math.log(2) / math.log1p(protocol.capacity_tolerance)))
    passes = _MOST_STEPS + halvings if experiment.at_capacity else 1
    sent = pl.concat(
        cell.workload.requests.select("prompt_tokens", "output_tokens") for cell in experiment.cells
    )
    prompt, output = sent.cast(pl.Int64).sum().row(0)
    primed = int(protocol.cache == "warm")
    warmups = 0 if experiment.simulated else protocol.warmup
    seconds = [position_seconds(experiment, position.config, halvings) for position in positions]
    prices = [position.config.price_per_hour for position in positions]
    start_s = _START_S.get(experiment.file.server.kind, _MODEL_START_S)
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
                f"a start takes {start_s:g} s, a step {_STEP_S * 1000:g} ms, and "
                f"{_PROMPT_TOKENS_A_SECOND:,} prompt tokens 1 s"
            )
        ),
    )


def position_seconds(experiment: Experiment, config: Config, halvings: int = 4) -> float:
    """The likely length of one position of `config`."""
    if experiment.simulated:
        return float(len(experiment.cells) * (8 if experiment.at_capacity else 1))
    # The probes at 1, 2, 4, ... times the speed take twice the first, and each later one less than half of
    # it.
    probes = 2 + halvings / 2 if experiment.at_capacity else 1
    start_s = _START_S.get(experiment.file.server.kind, _MODEL_START_S)
    return start_s + probes * sum(_cell_seconds(cell, config) for cell in experiment.cells)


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
