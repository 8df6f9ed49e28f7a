"""One simulation in progress: it sets up the arrays, runs the compiled loop and empties its buffers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tracefit.replay.core.errors import InputError
from tracefit.replay.runs.run import PHASES
from tracefit.replay.simulator.engine import client, clock, loop, phases, recorder, steady
from tracefit.replay.simulator.engine.clock import NEVER
from tracefit.replay.simulator.engine.prefixes import chain_hashes
from tracefit.replay.simulator.engine.pricing import cost_record
from tracefit.replay.simulator.engine.routing import POLICIES
from tracefit.replay.simulator.engine.state import NONE, PoolConfig, Records, new_state
from tracefit.replay.simulator.fleet import Fleet
from tracefit.replay.simulator.step_cost import StepCost
from tracefit.replay.workload.arrays import flat_hashes
from tracefit.replay.workload.options import Load
from tracefit.replay.workload.prefixes import session_numbers
from tracefit.replay.workload.workload import Workload

Ints = NDArray[np.int64]

TOKENS_IN_A_BATCH = 2**21
_ROWS_IN_A_BUFFER = 2**14
_LONGEST_S = 10 * 365 * 86_400  # far from the end of a 64-bit count of nanoseconds
_MOST_BLOCKS = 2**27


@dataclass(frozen=True)
class Traffic:
    """A workload as arrays, built once for any number of simulations."""

    arrival_s: NDArray[np.float64]
    prompt: Ints
    output: Ints
    measured: NDArray[np.bool_]
    hashes: Ints
    hash_starts: Ints
    shared_hashes: Ints  # the leading ones that another request has too; no one can look for the rest
    hash_block_size: int
    next_turn: Ints
    think_s: NDArray[np.float64]  # before the next turn
    session: Ints  # the row of its first request
    priority: Ints

    @classmethod
    def of(cls, workload: Workload, *, turns: bool = False) -> "Traffic":
        """The arrays of `workload`. Sessions are linked only with `turns`. Constants take no memory."""
        frame = workload.requests
        starts, hashes = np.broadcast_to(0, frame.height + 1), np.zeros(0, np.int64)
        shared = starts[1:]
        if workload.hash_block_size:
            flat, starts = flat_hashes(frame)
            hashes = np.array(flat, np.int64)
            chain_hashes(hashes, starts)
            repeated = np.flatnonzero(pl.Series(hashes).is_duplicated().to_numpy())
            shared = np.diff(np.searchsorted(repeated, starts))
        next_turn, think_s = np.broadcast_to(NONE, frame.height), np.broadcast_to(0.0, frame.height)
        if turns:
            following = frame.with_row_index().select(
                pl.when(pl.col("session").is_not_null()).then(
                    pl.col("index", "think_s").shift(-1).over("session")
                )
            )
            next_turn = following["index"].cast(pl.Int64).fill_null(NONE).to_numpy()
            think_s = following["think_s"].fill_nan(0).fill_null(0).clip(0).to_numpy()
        return cls(
            arrival_s=frame["arrival_s"].fill_null(0).to_numpy(),
            prompt=frame["prompt_tokens"].cast(pl.Int64).clip(1).to_numpy(),
            output=frame["output_tokens"].cast(pl.Int64).clip(1).to_numpy(),
            measured=~frame["lead_in"].to_numpy(),
            hashes=hashes,
            hash_starts=starts,
            shared_hashes=shared,
            hash_block_size=workload.hash_block_size or 1,
            next_turn=next_turn,
            think_s=think_s,
            session=session_numbers(frame, workload.hash_block_size),
            priority=frame["priority"].fill_null(0).to_numpy()
            if "priority" in frame.columns
            else np.broadcast_to(0, frame.height),
        )


def pool_configs(fleet: Fleet) -> list[PoolConfig]:
    return [
        PoolConfig(replica.scheduler, count, replica.parallel.data, replica.lockstep, role == "prefill")
        for role, replica, count in fleet.pools
    ]


class Simulation:
    """Call `advance` until `finished`. `requests` and `times` hold a record for each request."""

    def __init__(
        self,
        traffic: Traffic,
        load: Load,
        fleet: Fleet,
        *,
        costs: Sequence[StepCost] | None = None,
        token_times: bool = False,
        keeps_phases: bool = False,
        sample_every_s: float | None = None,
        skips_steady: bool = True,
        slow_gap_ms: float | None = None,
    ) -> None:
        fleet.check_runnable()
        pools, count = pool_configs(fleet), len(traffic.prompt)
        caching = [pool for pool in pools if pool.config.enable_prefix_caching]
        if (np.abs(traffic.arrival_s).max() + traffic.think_s.sum()) / load.speed > _LONGEST_S:
            raise InputError("This load would last more than ten years. Raise --speed or choose a --window.")
        blocks = ((p.config.num_gpu_blocks + p.config.num_cpu_blocks) * p.replicas * p.ranks for p in caching)
        if sum(blocks) > _MOST_BLOCKS:
            raise InputError(
                f"The fleet has more than {_MOST_BLOCKS:,} KV blocks, too many to follow. Simulate a "
                "--fraction of the traffic on fewer replicas, or pass --no-enable-prefix-caching."
            )
        room = max(pool.config.longest_request for pool in pools)
        self.state = new_state(
            pools,
            requests=count,
            longest=min(int((traffic.prompt + traffic.output).max()), room),
            hashes=traffic.hashes,
            hash_block_size=traffic.hash_block_size,
            window=fleet.replica.model.window,
        )
        self.state.engines["skips_steady"] &= skips_steady
        clock.reset(self.state)
        self.state.engines["is_polled"] = bool(fleet.options.router_delay_s)
        self.state.engines["polled_step"] = NONE
        self.requests = self.state.requests[:count]
        self.requests["prompt"], self.requests["output"] = traffic.prompt, traffic.output
        self.requests["priority"] = traffic.priority
        self.requests["identity"], self.requests["first_hash"] = np.arange(count), traffic.hash_starts[:-1]
        if caching and len(traffic.hashes):
            hashed = np.minimum(traffic.shared_hashes * traffic.hash_block_size, traffic.prompt)
            self.requests["shared_blocks"] = hashed // fleet.replica.block_size

        self.times = np.zeros(count, recorder.TIMES)
        self.times["measured"], self.times["stalled"], self.times["first_token"] = (
            traffic.measured,
            NONE,
            NONE,
        )
        if not load.concurrency:
            self.times["arrival_ns"] = np.rint(traffic.arrival_s / load.speed * 1e6).astype(np.int64) * 1000
        self._client = _new_client(traffic, load, fleet)
        self._recorder = self._new_recorder(traffic, token_times, sample_every_s)
        self._cursors = self._recorder.cursors[0]
        self.keeps_tokens, self._cursors["keeps_phases"] = token_times, keeps_phases
        self._cursors["slow_gap_ns"] = round(slow_gap_ms * 1e6) if slow_gap_ms else NEVER
        self._phases = phases.new_phases(self.state, count if keeps_phases else 0)
        costs = costs or fleet.step_costs()
        self._costs, cost = cost_record(*costs), costs[0]
        self.times["delay_ns"] = (
            np.rint((cost.front_end + cost.front_end_token * traffic.prompt) / 1000) * 1000
        )

    @property
    def finished(self) -> bool:
        return bool(self._client.pacing[0]["done"] == len(self.times))

    @property
    def preemptions(self) -> Records:
        """The preemptions of measured requests so far."""
        return self._recorder.preemptions[: self._cursors["preemptions"]]

    @property
    def fullest(self) -> Records:
        """A sample of each replica when its cache was fullest."""
        return self._recorder.fullest

    @property
    def counters(self) -> Records:
        """A sample of each replica in which only the counters are filled in."""
        return self._recorder.current

    def kv_usage(self, samples: Records) -> NDArray[np.float64]:
        """The share of its own replica's cache that each sample has in use."""
        usable = self.state.engines["usable_blocks"][self.state.firsts[samples["replica"]]]
        return np.asarray(samples["used_blocks"] / usable)

    def phases_ns(self, done: Ints) -> dict[str, Ints]:
        """Where the time of these requests went, from their sending on, without the front end's delay."""
        return dict(zip(PHASES, self._phases.spent_ns[done].T, strict=True))

    def advance(self, stop_s: float | None = None) -> None:
        """Run to the end, to the simulated time `stop_s`, or until tokens or samples must be taken."""
        cursors, stop_ns = self._cursors, NEVER if stop_s is None else int(stop_s * 1e9)
        while True:
            cursors["full"] = False
            loop.run(self.state, self._client, self._recorder, self._phases, self._costs, stop_ns)
            if cursors["preemptions"] > cursors["preemption_limit"]:
                log = self._recorder.preemptions
                self._recorder = self._recorder._replace(preemptions=np.concatenate([log, log]))
                cursors["preemption_limit"] += len(log)
            else:
                return
            if cursors["tokens"] > cursors["token_limit"] or cursors["samples"] > cursors["sample_limit"]:
                return

    def scale_to(self, replicas: int) -> None:
        """New requests now go only to the first `replicas` of a fleet of one pool. The others drain."""
        self._client.pacing[0]["replicas"] = replicas

    def take_samples(self) -> Records:
        """The samples since the last call."""
        samples = self._recorder.samples[: self._cursors["samples"]].copy()
        self._cursors["samples"] = 0
        return samples

    def take_tokens(self, done: Ints) -> tuple[Ints, Ints]:
        """The offsets and token times of all requests that are `done` since the last call."""
        buffer, first_token = self._recorder.token_us, self.times["first_token"]
        offsets, token_us = self._gather(done, self.requests["delivered"][done])
        first_token[done] = NONE
        # What is left moves to the start of the buffer.
        live = np.flatnonzero(first_token != NONE)
        starts, kept = self._gather(live, self.requests["output"][live])
        first_token[live] = starts[:-1]
        if len(kept) > self._cursors["token_limit"] // 2:
            self._cursors["token_limit"] += len(kept)
            buffer = np.empty(len(buffer) + len(kept), np.int64)
            self._recorder = self._recorder._replace(token_us=buffer)
        buffer[: len(kept)] = kept
        self._cursors["tokens"] = len(kept)
        return offsets, token_us

    def _gather(self, rows: Ints, lengths: Records) -> tuple[Ints, Ints]:
        offsets = np.zeros(len(rows) + 1, np.int64)
        np.cumsum(lengths, out=offsets[1:])
        values = np.empty(offsets[-1], np.int64)
        recorder.gather(self._recorder.token_us, self.times["first_token"][rows], offsets, values)
        return offsets, values

    def _new_recorder(
        self, traffic: Traffic, token_times: bool, sample_every_s: float | None
    ) -> recorder.Recorder:
        replicas = len(self.state.firsts) - 1
        slots = min(
            self.state.slots.shape[1] * self.state.engines["lockstep"].max(), len(self.times)
        )  # in one step
        cursors = np.zeros(1, recorder.CURSORS)
        cursors["keeps_tokens"], cursors["token_limit"] = token_times, TOKENS_IN_A_BATCH
        cursors["preemption_limit"] = cursors["sample_limit"] = _ROWS_IN_A_BUFFER
        cursors["next_sample_ns"] = 0 if sample_every_s else NEVER
        cursors["sample_every_ns"] = round((sample_every_s or 0) * 1e6) * 1000
        tokens = (
            TOKENS_IN_A_BATCH + int(np.partition(traffic.output, -slots)[-slots:].sum()) if token_times else 0
        )
        current = np.zeros(replicas, recorder.SAMPLE)
        current["replica"] = np.arange(replicas)
        return recorder.Recorder(
            cursors=cursors,
            times=self.times,
            token_us=np.empty(tokens, np.int64),
            preemptions=np.empty(_ROWS_IN_A_BUFFER + slots, recorder.PREEMPTION),
            samples=np.empty(_ROWS_IN_A_BUFFER + replicas, recorder.SAMPLE),
            current=current,
            fullest=current.copy(),
            step_times=np.empty((2, steady.MOST_STEPS), np.int64),
        )


def _new_client(traffic: Traffic, load: Load, fleet: Fleet) -> client.Client:
    count = len(traffic.prompt)
    pacing = np.zeros(1, client.PACING)
    pacing["closed"] = bool(load.concurrency)
    pacing["listens"] = bool(load.concurrency or load.max_in_flight or load.gate or load.wait_for_turns)
    pacing["replicas"], pacing["prefill_replicas"] = fleet.replicas, fleet.count("prefill")
    pacing["listens"] |= pacing["prefill_replicas"] > 0
    pacing["limit"] = min(load.concurrency or load.max_in_flight or count, count)
    pacing["gate"] = min(load.gate or 0, count + 1)
    pacing["gate_timeout_ns"] = round(min(load.gate_timeout_s, _LONGEST_S / count) * 1e9)
    pacing["routing"] = POLICIES[fleet.routing]
    pacing["long_replicas"] = fleet.count("long prompts")
    pacing["long_prompt_tokens"] = fleet.options.long_prompt_tokens or 0
    pacing["poll_every_ns"] = every_ns = round((fleet.options.router_delay_s or 0) * 1e9)
    first_ns = 0 if load.concurrency else int(traffic.arrival_s.min() / load.speed * 1e9) - 1000
    pacing["next_poll_ns"] = first_ns - first_ns % every_ns if every_ns else NEVER
    turns = np.zeros(count, client.TURN)
    turns["next"], turns["think_ns"] = traffic.next_turn, np.rint(traffic.think_s / load.speed * 1e9)
    recorded = np.ones(count, np.bool_)
    recorded[traffic.next_turn[traffic.next_turn != NONE]] = False
    return client.Client(
        pacing=pacing,
        recorded=np.flatnonzero(recorded),
        turns=turns,
        queue=np.empty(count, np.int64),
        events=np.empty(count + 1, client.EVENT),
        sessions=np.array(traffic.session, np.int64),
        homes=np.full(count, NONE, np.int64),
    )
