"""Small workloads and deployments for tests, and our scheduler's step log in the oracle's format."""

import json
import subprocess
from contextlib import contextmanager

import numpy as np
import polars as pl

from tests.waiting import TRACEFIT
from tracefit.replay.simulator.engine import manual
from tracefit.replay.simulator.engine.pricing import cost_record
from tracefit.replay.simulator.engine.state import FINISHED, RUNNING, PoolConfig, new_state
from tracefit.replay.simulator.fleet import Deployment
from tracefit.replay.simulator.scheduler_config import CacheGroup, SchedulerConfig
from tracefit.replay.simulator.simulate import simulate
from tracefit.replay.simulator.step_cost import linear_cost
from tracefit.replay.traces.trace import Trace
from tracefit.replay.workload.options import Load
from tracefit.replay.workload.workload import Workload


def workload(arrival_s, prompt, output, hash_block_size=None, **columns):
    frame = pl.DataFrame({"arrival_s": arrival_s}, schema={"arrival_s": pl.Float64}).with_columns(
        **{
            name: pl.Series(value) if np.ndim(value if name != "hash_ids" else [0]) else pl.lit(value)
            for name, value in {"prompt_tokens": prompt, "output_tokens": output, **columns}.items()
        }
    )
    requests = Trace.from_frame("test", frame).requests.with_columns(lead_in=False)
    return Workload("test", "all", requests, hash_block_size)


def deployment(**flags):
    """Steps of 10 ms + 0.1 ms a token, scheduled synchronously, unless `flags` say otherwise."""
    usual = {"step_ms": 10, "token_ms": 0.1, "async_scheduling": False, "block_size": 16}
    return Deployment.from_flags("llama-3.1-8b", None, {**usual, "num_gpu_blocks_override": 10_000, **flags})


def tables(requests, load=None, **flags):
    return simulate(requests, load or Load(), deployment(**flags)).collect()


@contextmanager
def emulator(*words):
    """The URL of `tracefit emulate`, in a process of its own."""
    with subprocess.Popen(
        [*TRACEFIT, "emulate", "--port", "0", "--json", *map(str, words)], stdout=subprocess.PIPE
    ) as child:
        try:
            yield json.loads(child.stdout.readline())["url"]
        finally:
            child.terminate()


def step_log(config, specs):
    """The `expected` part of an oracle file, from our scheduler."""
    hashes = [[spec["prefix_group"]] * spec["prefix_len"] for spec in specs]
    config = dict(config)
    pattern = config.pop("acceptance", [0])
    groups = tuple(CacheGroup(*group) for group in config.pop("cache_groups", [()]))
    state = new_state(
        [PoolConfig(SchedulerConfig(**config, cache_groups=groups))],
        requests=len(specs),
        longest=config["max_model_len"],
        hashes=np.array([value for each in hashes for value in each], np.int64),
        hash_block_size=1,
    )._replace(acceptance=np.array(pattern, np.int8))
    requests, ids = state.requests[: len(specs)], [spec["id"] for spec in specs]
    requests["prompt"], requests["output"] = (
        [spec[key] for spec in specs] for key in ("prompt_len", "output_len")
    )
    requests["priority"] = [spec.get("priority", 0) for spec in specs]
    requests["identity"] = np.arange(len(specs))
    requests["first_hash"] = np.cumsum([0, *map(len, hashes)])[:-1]
    if config["enable_prefix_caching"]:
        requests["shared_blocks"] = [len(each) // config["block_size"] for each in hashes]

    costs, steps = cost_record(linear_cost(1, 0)), []
    outcomes = {name: {"token_steps": [], "admissions": []} for name in ids}
    while (requests["status"] != FINISHED).any():
        for index, spec in enumerate(specs):
            if spec["arrival_step"] == len(steps):
                manual.add(state, index, 0, 1, 0)
        before = requests.copy()
        manual.schedule(state, costs, 0)
        admitted = (requests["status"] == RUNNING) & (before["status"] != RUNNING)
        tokens = requests["computed"] - np.where(admitted, requests["hit"], before["computed"])
        for i in np.flatnonzero(admitted):
            outcomes[ids[i]]["admissions"].append([len(steps), requests["hit"][i]])
        steps.append(
            {
                "step": len(steps),
                "scheduled": {ids[i]: tokens[i] for i in np.flatnonzero(tokens > 0)},
                "preempted": [
                    ids[i] for i in np.flatnonzero(requests["preemptions"] > before["preemptions"])
                ],
                "free_blocks": state.engines["free_blocks"][0],
            }
        )
        before = requests["delivered"].copy()
        manual.deliver(state, 0)
        for i, new in enumerate(requests["delivered"] - before):
            outcomes[ids[i]]["token_steps"] += [len(steps) - state.flights.shape[1]] * new
    for name, count in zip(ids, requests["preemptions"], strict=True):
        outcomes[name]["preemptions"] = count
    return {"steps": steps, "requests": outcomes}


def assert_same_hits(case):
    """For an oracle file with offloading. vLLM takes more steps around a load, so only hits are compared."""

    def hits(log):
        return {name: outcome["admissions"][0][1] for name, outcome in log["requests"].items()}

    def ours(cpu_blocks):
        return hits(step_log(case["config"] | {"num_cpu_blocks": cpu_blocks}, case["requests"]))

    theirs = hits(case["expected"])
    found = ours(case["config"]["num_cpu_blocks"])
    if "cache_groups" in case["config"]:  # the order in which a window's pages are dropped is approximate
        assert np.mean([found[name] == hit for name, hit in theirs.items()]) >= 0.85
        assert abs(sum(found.values()) / sum(theirs.values()) - 1) < 0.12
    else:
        assert found == theirs
    assert sum(ours(0).values()) < sum(theirs.values()) < sum(ours(10_000).values())
