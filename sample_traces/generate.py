"""Writes the sample logs. Every value is invented: `python -m tracefit.sample_traces.generate FOLDER`."""

import heapq
import json
import math
import random
import sys
from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import count
from pathlib import Path
from typing import NamedTuple

START = datetime(2026, 3, 2, 10)
SECONDS = 600
GATEWAY_START, GATEWAY_SECONDS = datetime(2026, 3, 2, 13, 52), 960
BLOCK = 512  # tokens a hash, as in Mooncake's layout


class Tenant(NamedTuple):
    """A share of the traffic, with the median prompt and output of its lognormal lengths."""

    name: str
    weight: float
    prompt: int
    output: int


class Traffic(NamedTuple):
    """Arrivals switch between a calm rate and a burst rate, in requests a second."""

    calm: float
    burst: float
    sigma: float
    max_tokens: int  # prompt + output stay under this
    tenants: tuple[Tenant, ...]
    max_output: int | None = None  # replies are cut here, as by an application's max_tokens


TABLES = {
    "chat": Traffic(
        6.5,
        19,
        0.7,
        8192,
        (Tenant("assistant", 6, 600, 200), Tenant("support", 3, 1300, 110), Tenant("search", 1, 2600, 60)),
    ),
    "summarization": Traffic(
        0.8, 4, 0.5, 32768, (Tenant("tickets", 2, 4500, 250), Tenant("contracts", 1, 11000, 700))
    ),
    "reasoning": Traffic(
        0.6, 1.5, 0.7, 32768, (Tenant("maths", 1, 350, 5500), Tenant("code", 1, 1400, 3500))
    ),
    "support": Traffic(
        1, 4, 0.4, 4096, (Tenant("helpdesk", 2, 300, 75), Tenant("billing", 1, 500, 55)), max_output=100
    ),
}


class Draws:
    """Built on `random.random` alone, whose sequence Python keeps the same in every version."""

    def __init__(self, seed: str) -> None:
        self.uniform = random.Random(seed).random

    def exponential(self, mean: float) -> float:
        return -mean * math.log(1 - self.uniform())

    def lognormal(self, median: float, sigma: float) -> int:
        normal = math.sqrt(2 * self.exponential(1)) * math.cos(2 * math.pi * self.uniform())
        return max(1, round(median * math.exp(sigma * normal)))


def _arrivals(traffic: Traffic, draws: Draws) -> Iterator[float]:
    now = 0.0
    while now < SECONDS:
        for rate, mean_s in ((traffic.calm, 40), (traffic.burst, 8)):
            until = min(SECONDS, now + mean_s / 2 + draws.exponential(mean_s / 2))
            while (now := now + draws.exponential(1 / rate)) < until:
                yield now
            now = until


def table(name: str) -> Iterator[str]:
    """A gateway's CSV export."""
    traffic, draws = TABLES[name], Draws(name)
    tickets = [tenant for tenant in traffic.tenants for _ in range(round(tenant.weight))]
    yield "timestamp,tenant,prompt_tokens,output_tokens"
    for seconds in _arrivals(traffic, draws):
        tenant = tickets[int(draws.uniform() * len(tickets))]
        prompt = output = traffic.max_tokens
        while prompt + output >= traffic.max_tokens:
            prompt = draws.lognormal(tenant.prompt, traffic.sigma)
            output = min(
                draws.lognormal(tenant.output, traffic.sigma), traffic.max_output or traffic.max_tokens
            )
        at = (START + timedelta(seconds=seconds)).isoformat(timespec="milliseconds")
        yield f"{at}Z,{tenant.name},{prompt},{output}"


def agentic() -> Iterator[str]:
    """Agents that share one of three system prompts, and send their growing history at each turn."""
    draws, fresh = Draws("agentic"), count()
    systems = [[next(fresh) for _ in range(blocks)] for blocks in (3, 4, 6)]
    rows: list[tuple[float, dict[str, object]]] = []
    start_s = 0.0
    for session in count():
        if (start_s := start_s + draws.exponential(6)) >= SECONDS:
            break
        history = list(systems[int(draws.uniform() * len(systems))])
        prompt, now, think_s = len(history) * BLOCK + draws.lognormal(300, 0.6), start_s, None
        for _ in range(2 + int(draws.exponential(7))):
            output = draws.lognormal(140, 0.7)
            if now >= SECONDS or prompt + output >= 32768:
                break
            history += [next(fresh) for _ in range(prompt // BLOCK - len(history))]
            hashes = history + [next(fresh)] * (prompt % BLOCK > 0)
            row: dict[str, object] = {
                "timestamp": round(now * 1000),
                "input_length": prompt,
                "output_length": output,
            }
            rows.append(
                (now, row | {"session_id": f"agent-{session}", "think_s": think_s, "hash_ids": hashes})
            )
            think_s = round(0.3 + draws.exponential(3), 3)
            now += 0.3 + 0.02 * output + think_s
            prompt += output + draws.lognormal(450, 0.9)
    for _, fields in sorted(rows, key=lambda timed: timed[0]):
        yield json.dumps(fields, separators=(",", ":"))


def _gateway_requests(draws: Draws) -> Iterator[tuple[float, str, str, int, int, int]]:
    """Arrival, tenant, session, prompt, cached and output tokens."""
    start_s = 0.0
    for session in count():
        if (start_s := start_s + draws.exponential(2)) >= GATEWAY_SECONDS:
            break
        now, prompt, cached = start_s, draws.lognormal(500, 0.4), 0
        for _ in range(1 + min(int(draws.exponential(4)), 9)):
            output = min(draws.lognormal(110, 0.5), 200)
            if now < GATEWAY_SECONDS:
                yield now, "assistant", f"c{session}", prompt, cached, output
            now += 4 + draws.exponential(12)
            prompt, cached = prompt + output + draws.lognormal(60, 0.6), prompt // 16 * 16
    now = 0.0
    while (now := now + draws.exponential(1)) < GATEWAY_SECONDS:
        yield now, "search", "", draws.lognormal(1200, 0.3), 0, draws.lognormal(45, 0.4)
    now = 0.0
    while (now := now + draws.exponential(3)) < GATEWAY_SECONDS:
        yield now, "evals", "", draws.lognormal(120, 0.3), 0, draws.lognormal(130, 0.15)
    for wave_s in range(480, 570, 3):  # from 14:00, a test suite sends its prompts in waves
        for _ in range(55):
            at = wave_s + 0.3 * draws.uniform()
            yield at, "evals", "", draws.lognormal(120, 0.3), 0, draws.lognormal(130, 0.15)


def gateway() -> Iterator[str]:
    """The demo's log. Its latencies are those of a plain queue for 24 sequence slots."""
    free_at = [0.0] * 24
    yield "timestamp,tenant,session_id,prompt_tokens,cached_tokens,output_tokens,ttft_ms,e2e_ms"
    for at, tenant, session, prompt, cached, output in sorted(_gateway_requests(Draws("gateway"))):
        busy = sum(end > at for end in free_at)
        first = max(at, free_at[0]) + 0.034 + 0.0004 * busy + (prompt - cached) / 80_000
        last = first + (output - 1) * (0.0040 + 0.0001 * busy)
        heapq.heapreplace(free_at, last)
        stamp = (GATEWAY_START + timedelta(seconds=at)).isoformat(timespec="milliseconds")
        times = f"{1000 * (first - at):.0f},{1000 * (last - at):.0f}"
        yield f"{stamp}Z,{tenant},{session},{prompt},{cached},{output},{times}"


def write(folder: Path) -> None:
    """Write every log."""
    logs = {f"{name}.csv": table(name) for name in TABLES} | {"agentic.jsonl": agentic()}
    logs["gateway.csv"] = gateway()
    for name, lines in logs.items():
        (folder / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8", newline="\n")


if __name__ == "__main__":
    write(Path(sys.argv[1] if len(sys.argv) > 1 else "."))
