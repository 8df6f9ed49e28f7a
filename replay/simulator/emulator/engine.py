"""One replica's scheduler, stepped in real time."""

import asyncio
import time
import zlib
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tracefit.replay.simulator.deployment import Deployment
from tracefit.replay.simulator.emulator.metrics import Totals
from tracefit.replay.simulator.engine import manual
from tracefit.replay.simulator.engine.blocks import chain_hashes, forget_cache
from tracefit.replay.simulator.engine.pricing import cost_record
from tracefit.replay.simulator.engine.state import NONE, new_state

_SPARE_ROWS = 1024  # beyond the slots; more requests than that wait outside the scheduler, in order


@dataclass(eq=False)
class Generation:
    """A request. `on_token` is called with it each time `tokens` has gone up."""

    prompt: NDArray[np.int64]
    output_tokens: int
    salt: str
    on_token: Callable[["Generation"], None]
    tokens: int = 0
    cached_tokens: int = 0
    arrival_ns: int = 0
    row: int = NONE
    aborted: bool = False


class LiveEngine:
    """Steps end on the model's clock, so a late timer delays one event and never adds up."""

    def __init__(self, deployment: Deployment) -> None:
        self.config = config = deployment.scheduler
        self.totals = Totals()
        rows = config.max_num_seqs + _SPARE_ROWS
        longest = min(config.max_model_len, config.longest_request)
        self._hashes_in_a_row = longest // config.block_size if config.enable_prefix_caching else 0
        self._state = new_state(
            config,
            requests=rows,
            longest=longest,
            hashes=np.empty(rows * self._hashes_in_a_row, np.int64),
            hash_block_size=config.block_size,
            window=deployment.model.window,
        )
        self.replica = self._state.engines[0]
        self._costs, self._front_end_ns = (
            cost_record(deployment.step_cost),
            int(deployment.step_cost.front_end),
        )
        self._weights = np.random.default_rng(0).integers(0, 2**62, config.block_size) * 2 + 1
        self._free_rows = list(reversed(range(rows)))
        self._by_row: dict[int, Generation] = {}
        self._arriving: deque[Generation] = deque()
        self._awake = False
        self._identity = 0
        self._compile()

    @property
    def waiting(self) -> int:
        return int(self.replica["num_waiting"]) + sum(not each.aborted for each in self._arriving)

    def submit(self, generation: Generation) -> None:
        generation.arrival_ns = time.monotonic_ns()
        self._arriving.append(generation)
        if not self._awake:
            self._wake_for_arrival()

    def abort(self, generation: Generation) -> None:
        """Stop a request whose client has hung up."""
        generation.aborted = True
        if self._by_row.get(generation.row) is generation:
            manual.abort(self._state, generation.row)
            self._retire_if_delivered(generation.row)

    def reset_prefix_cache(self) -> bool:
        """Like vLLM, this refuses while requests hold blocks."""
        if self.replica["num_running"]:
            return False
        forget_cache(self._state)
        return True

    def _compile(self) -> None:
        """Before the first request has to wait for it."""
        chain_hashes(np.zeros(0, np.int64), np.zeros(1, np.int64))
        manual.add(self._state, 0)
        manual.abort(self._state, 0)
        manual.deliver(self._state)
        manual.schedule(self._state, self._costs)

    def _wake_for_arrival(self) -> None:
        self._awake = bool(self._arriving)
        if self._awake:
            due_ns = self._arriving[0].arrival_ns + self._front_end_ns
            self.replica["wake_ns"] = max(due_ns, self.replica["wake_ns"])
            self._sleep()

    def _sleep(self) -> None:
        asyncio.get_running_loop().call_later(
            (int(self.replica["wake_ns"]) - time.monotonic_ns()) / 1e9, self._step
        )

    def _step(self) -> None:
        count = manual.deliver(self._state)
        for row in self._state.batches[0, self.replica["turn"], :count].tolist():
            self._emit(row)
        arrived_by = int(self.replica["wake_ns"]) - self._front_end_ns
        while self._arriving and self._free_rows and self._arriving[0].arrival_ns <= arrived_by:
            if not (generation := self._arriving.popleft()).aborted:
                self._add(generation)
        if manual.schedule(self._state, self._costs):
            self.totals.preemptions += int(self.replica["victims"])
            self._sleep()
        else:
            self._wake_for_arrival()

    def _emit(self, row: int) -> None:
        generation, totals = self._by_row[row], self.totals
        if generation.aborted:
            self._retire_if_delivered(row)
            return
        generation.tokens += 1
        totals.generation_tokens += 1
        if generation.tokens == 1:
            generation.cached_tokens = int(self._state.requests[row]["first_hit"])
            totals.prompt_tokens += len(generation.prompt)
            totals.prefix_hits += generation.cached_tokens
            totals.ttft.observe((time.monotonic_ns() - generation.arrival_ns) / 1e9)
        if generation.tokens == generation.output_tokens:
            totals.finished += 1
            totals.e2e.observe((time.monotonic_ns() - generation.arrival_ns) / 1e9)
            self._retire_if_delivered(row)
        generation.on_token(generation)

    def _retire_if_delivered(self, row: int) -> None:
        request = self._state.requests[row]
        if request["generated"] == request["delivered"]:
            del self._by_row[row]
            self._free_rows.append(row)

    def _add(self, generation: Generation) -> None:
        row = generation.row = self._free_rows.pop()
        self._by_row[row] = generation
        self._identity += 1
        self._state.requests[row] = 0
        request, size = self._state.requests[row], self.config.block_size
        request["prompt"], request["output"] = len(generation.prompt), generation.output_tokens
        request["identity"], request["first_hash"] = self._identity, row * self._hashes_in_a_row
        if full := min(len(generation.prompt) // size, self._hashes_in_a_row):
            hashes = self._state.hashes[request["first_hash"] :][:full]
            salt = zlib.crc32(generation.salt.encode())
            hashes[:] = generation.prompt[: full * size].reshape(full, size) @ self._weights + salt
            chain_hashes(hashes, np.array([0, full]))
            request["shared_blocks"] = full
        manual.add(self._state, row)
