"""One replica's schedulers, and those that prefill for it, stepped in real time; and their /metrics."""

import asyncio
import heapq
import itertools
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from prometheus_client import Histogram, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from tracefit.replay.simulator.engine import clock, manual
from tracefit.replay.simulator.engine.prefixes import chain_hashes, forget_cache
from tracefit.replay.simulator.engine.pricing import cost_record
from tracefit.replay.simulator.engine.simulation import pool_configs
from tracefit.replay.simulator.engine.state import ENDLESS, FINISHED, NONE, new_state
from tracefit.replay.simulator.fleet import Fleet

_BUCKETS_S = (0.01, 0.02, 0.04, 0.08, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640, 2560)


def _histogram(name: str) -> Histogram:
    return Histogram(f"vllm:{name}", "Emulated.", buckets=_BUCKETS_S, registry=None)


@dataclass
class Totals:
    """Since the emulator started."""

    preemptions: int = 0
    prompt_tokens: int = 0
    generation_tokens: int = 0
    prefix_hits: int = 0
    finished: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    ttft: Histogram = field(default_factory=lambda: _histogram("time_to_first_token_seconds"))
    e2e: Histogram = field(default_factory=lambda: _histogram("e2e_request_latency_seconds"))


@dataclass(frozen=True)
class Snapshot(Collector):
    """One scrape."""

    model: str
    totals: Totals
    running: int
    waiting: int
    kv_usage: float
    cache_config: Mapping[str, Any]
    speculates: bool

    def text(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        totals, labels = self.totals, {"engine": "0", "model_name": self.model}
        queried = totals.prompt_tokens if self.cache_config["enable_prefix_caching"] else 0
        speculation = (
            ("spec_decode_num_draft_tokens", "counter", totals.draft_tokens, labels),
            ("spec_decode_num_accepted_tokens", "counter", totals.accepted_tokens, labels),
        )
        for name, kind, value, own_labels in (
            ("num_requests_running", "gauge", self.running, labels),
            ("num_requests_waiting", "gauge", self.waiting, labels),
            ("kv_cache_usage_perc", "gauge", self.kv_usage, labels),
            ("num_preemptions", "counter", totals.preemptions, labels),
            ("prompt_tokens", "counter", totals.prompt_tokens, labels),
            ("generation_tokens", "counter", totals.generation_tokens, labels),
            ("prefix_cache_queries", "counter", queried, labels),
            ("prefix_cache_hits", "counter", totals.prefix_hits, labels),
            *(speculation if self.speculates else ()),
            ("request_success", "counter", totals.finished, labels | {"finished_reason": "length"}),
            (
                "cache_config_info",
                "gauge",
                1,
                {"engine": "0"} | {k: str(v) for k, v in self.cache_config.items()},
            ),
        ):
            metric = Metric(f"vllm:{name}", "Emulated.", kind)
            metric.add_sample(metric.name + ("_total" if kind == "counter" else ""), own_labels, value)
            yield metric
        for histogram in (totals.ttft, totals.e2e):
            for metric in histogram.collect():
                metric.samples = [sample._replace(labels=labels | sample.labels) for sample in metric.samples]
                yield metric


_SPARE_ROWS = 1024  # beyond the slots; more requests than that wait outside the scheduler, in order


@dataclass(eq=False)
class Generation:
    """A request. `on_token` is called with it each time there are new `tokens` to send."""

    prompt: NDArray[np.int64]
    output_tokens: int
    salt: str
    on_token: Callable[["Generation"], None]
    priority: int = 0
    tokens: int = 0
    cached_tokens: int = 0
    arrival_ns: int = 0
    streamed: int = 0  # of `tokens`, before this call
    row: int = NONE
    engine: int = NONE  # none while its cache is in transfer
    aborted: bool = False


class LiveEngine:
    """Steps end on the model's clock, so a late timer delays one event and never adds up."""

    def __init__(self, fleet: Fleet) -> None:
        fleet.check_runnable()
        self.config = config = fleet.replica.scheduler
        self._prefill_replicas = fleet.count("prefill")
        self.totals = Totals()
        pools = pool_configs(fleet)
        rows = sum(pool.config.max_num_seqs * pool.ranks * pool.replicas for pool in pools) + _SPARE_ROWS
        longest = min(config.max_model_len, config.longest_request)
        self._hashes_in_a_row = longest // config.block_size if config.enable_prefix_caching else 0
        self._state = new_state(
            pools,
            requests=rows,
            longest=longest,
            hashes=np.empty(rows * self._hashes_in_a_row, np.int64),
            hash_block_size=config.block_size,
            window=fleet.replica.model.window,
        )
        self.engines = self._state.engines
        self._cost = fleet.step_costs()[0]
        self._costs = cost_record(*fleet.step_costs())
        self._weights = np.random.default_rng(0).integers(0, 2**62, config.block_size) * 2 + 1
        self._free_rows = list(reversed(range(rows)))
        self._by_row: dict[int, Generation] = {}
        self._arriving: list[tuple[int, int, Generation]] = []  # a heap, by when the front end is done
        self._submitted = itertools.count()
        self._transfers: list[tuple[int, int]] = []  # a heap of rows in transfer, by when they arrive
        self._timer: asyncio.TimerHandle | None = None
        self._now_ns = 0
        self._identity = 0
        self._compile()

    @property
    def waiting(self) -> int:
        return int(self.engines["num_waiting"].sum()) + sum(not each.aborted for *_, each in self._arriving)

    def submit(self, generation: Generation) -> None:
        generation.arrival_ns = time.monotonic_ns()
        due_ns = generation.arrival_ns + self._front_end_ns(generation)
        heapq.heappush(self._arriving, (due_ns, next(self._submitted), generation))
        self._sleep()

    def abort(self, generation: Generation) -> None:
        """Stop a request whose client has hung up."""
        generation.aborted = True
        if self._by_row.get(generation.row) is generation and generation.engine != NONE:
            manual.abort(self._state, generation.engine, generation.row)
            self._retire_if_delivered(generation.row)
            self._sleep()

    def reset_prefix_cache(self) -> bool:
        """Like vLLM, this refuses while requests hold blocks."""
        if self.engines["num_running"].any():
            return False
        forget_cache(self._state)
        return True

    def _compile(self) -> None:
        """Before the first request has to wait for it."""
        chain_hashes(np.zeros(0, np.int64), np.zeros(1, np.int64))
        manual.abort(self._state, manual.add(self._state, 0, 0, 1, 0), 0)
        manual.deliver(self._state, 0)
        manual.schedule(self._state, self._costs, 0)
        if self._prefill_replicas:
            manual.hand_over(self._state, self._costs, 0, 0, 0)
        clock.reset(self._state)

    def _front_end_ns(self, generation: Generation) -> int:
        return int(self._cost.front_end + self._cost.front_end_token * len(generation.prompt))

    def _next_event(self) -> tuple[int, Callable[[], None]]:
        """At equal times requests are queued first, so that they are in time for the step."""
        first = int(self.engines["wake_ns"].argmin())
        soonest: tuple[int, Callable[[], None]] = (
            int(self.engines[first]["wake_ns"]),
            lambda: self._step(first),
        )
        if self._transfers and self._transfers[0][0] <= soonest[0]:
            soonest = self._transfers[0][0], self._receive
        if self._arriving and self._free_rows:
            due_ns = max(self._arriving[0][0], self._now_ns)
            if due_ns <= soonest[0]:
                soonest = due_ns, lambda: self._add(heapq.heappop(self._arriving)[2])
        return soonest

    def _sleep(self) -> None:
        if self._timer:
            self._timer.cancel()
        if (due_ns := self._next_event()[0]) != clock.NEVER:
            self._timer = asyncio.get_running_loop().call_later(
                (due_ns - time.monotonic_ns()) / 1e9, self._wake
            )

    def _wake(self) -> None:
        due_ns, act = self._next_event()
        while True:
            self._now_ns = due_ns
            act()
            due_ns, act = self._next_event()
            # Requests that are due join at once. A late step first lets the sockets have a turn.
            if due_ns > min(time.monotonic_ns(), int(self.engines["wake_ns"].min()) - 1):
                break
        self._sleep()

    def _step(self, first: int) -> None:
        ranks = self.engines[first : first + self.engines[first]["lockstep"]]
        for number, engine in enumerate(ranks, first):
            count = manual.deliver(self._state, number)
            for row, _, drafts, emits in self._state.batches[number, engine["turn"], :count].tolist():
                if emits and engine["prefills_only"]:
                    self._by_row[row].engine = NONE
                    arrival_ns = manual.hand_over(self._state, self._costs, number, row, self._now_ns)
                    heapq.heappush(self._transfers, (arrival_ns + self._front_end_ns(self._by_row[row]), row))
                elif emits:
                    self.totals.draft_tokens += max(0, drafts)
                    self.totals.accepted_tokens += emits - 1
                    self._emit(row)
                else:
                    self._retire_if_delivered(row)
        if manual.schedule(self._state, self._costs, first):
            self.totals.preemptions += int(ranks["victims"].sum())

    def _receive(self) -> None:
        _, row = heapq.heappop(self._transfers)
        if self._by_row[row].aborted:
            self._retire_if_delivered(row)
        else:
            self._by_row[row].engine = manual.add(self._state, row, 0, 1, self._now_ns)

    def _emit(self, row: int) -> None:
        generation, totals = self._by_row[row], self.totals
        before, generation.tokens = generation.tokens, int(self._state.requests[row]["delivered"])
        totals.generation_tokens += generation.tokens - before
        if not before:
            generation.cached_tokens = int(self._state.requests[row]["first_hit"])
            totals.prompt_tokens += len(generation.prompt)
            totals.prefix_hits += generation.cached_tokens
            totals.ttft.observe((time.monotonic_ns() - generation.arrival_ns) / 1e9)
        if last := generation.tokens == generation.output_tokens:
            totals.finished += 1
            totals.e2e.observe((time.monotonic_ns() - generation.arrival_ns) / 1e9)
            self._retire_if_delivered(row)
        if last or not before or generation.tokens - generation.streamed >= self.config.stream_interval:
            generation.on_token(generation)
            generation.streamed = generation.tokens

    def _retire_if_delivered(self, row: int) -> None:
        request = self._state.requests[row]
        if request["status"] == FINISHED and not request["in_flight"] and self._by_row.pop(row, None):
            self._free_rows.append(row)

    def _add(self, generation: Generation) -> None:
        if generation.aborted:
            return
        row = generation.row = self._free_rows.pop()
        self._by_row[row] = generation
        self._identity += 1
        self._state.requests[row] = 0
        request, size = self._state.requests[row], self.config.block_size
        request["prompt"], request["output"] = len(generation.prompt), generation.output_tokens
        request["identity"], request["first_hash"] = self._identity, row * self._hashes_in_a_row
        request["priority"] = np.clip(generation.priority, -ENDLESS, ENDLESS)
        if full := min(len(generation.prompt) // size, self._hashes_in_a_row):
            hashes = self._state.hashes[request["first_hash"] :][:full]
            salt = zlib.crc32(generation.salt.encode())
            hashes[:] = generation.prompt[: full * size].reshape(full, size) @ self._weights + salt
            chain_hashes(hashes, np.array([0, full]))
            request["shared_blocks"] = full
        pool = (1, self._prefill_replicas) if self._prefill_replicas else (0, 1)
        generation.engine = manual.add(self._state, row, *pool, self._now_ns)
