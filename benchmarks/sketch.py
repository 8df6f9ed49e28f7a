"""A closed form of many cases at once, which tells a fit which way to go at a thousandth of the cost.

It gives only the change with the coefficients. The level comes from simulating every case, at `anchor`.
"""

import numpy as np

from tracefit.replay.simulator.engine.pricing import cost_record
from tracefit.replay.simulator.operators import Step, operator_ms


def _load(case, coefficients) -> tuple[float, ...]:
    fleet, traffic = case.fleet.with_cache(case.kv_tokens), case.traffic
    replica, count = fleet.replica, len(traffic.prompt)
    config, engines = replica.scheduler, replica.parallel.data * fleet.replicas
    prompt, output = traffic.prompt.mean(), traffic.output.mean()
    new, clients = prompt, min(case.load.concurrency or count, count)
    asking = max(1, clients / engines)
    running = max(1, min(asking, config.max_num_seqs, replica.kv_tokens / (prompt + output / 2)))
    if case.workload.label == "open loop" and not case.load.concurrency:  # the batch follows from the rate
        simulation = case.simulate(coefficients)
        first, last = (np.sort(simulation.times[f"{name}_ns"]) for name in ("first", "last"))
        asking = running = max(1, (np.arange(1, count + 1) - last.searchsorted(first)).mean() / engines)
        new, clients = max(2, prompt - simulation.requests["first_hit"].mean()), 0
    drafts, mixes = config.num_speculative_tokens, not fleet.count("prefill")
    engine = config.max_num_batched_tokens, replica.model.window, replica.parallel.data, case.front_end, mixes
    return prompt, new, output, asking, running, clients / count, drafts, config.acceptance_rate, *engine


class Sketch:
    """Stands for `cases` in a `Problem`."""

    def __init__(self, cases, prior) -> None:
        self.cases, self.observed = cases, [each for case in cases for each in case.observed]
        # Pricing a fleet is the slow part, and many differ only in the size of their CUDA graphs.
        costs = [case.fleet.step_costs(coefficients=prior)[0] for case in cases]
        keys = [cost._replace(graph_tokens=0) for cost in costs]
        self._fleets = dict(zip(keys, (case.fleet for case in cases), strict=True))
        self._rows = np.repeat(np.arange(len(cases)), [len(case.observed) for case in cases])
        self._which = np.array([list(self._fleets).index(key) for key in keys])[self._rows]
        self._graph_tokens = np.array([cost.graph_tokens for cost in costs])[self._rows]
        self._metrics = np.array([each.metric for each in self.observed])

    def anchor(self, coefficients) -> None:
        simulated = np.concatenate([case.errors(coefficients) for case in self.cases])
        self._loads = np.array([_load(case, coefficients) for case in self.cases], float)[self._rows].T
        self._offset = 0.0
        self._offset = simulated - self.errors(coefficients)

    def errors(self, coefficients) -> np.ndarray:
        costs = cost_record(
            *(each.step_costs(coefficients=coefficients)[0] for each in self._fleets.values())
        )
        cost = costs[self._which].view(np.recarray)
        cost.graph_tokens = self._graph_tokens
        prompt, new, output, asking, running, first_wave, drafts, accepted = self._loads[:8]
        budget, window, ranks, front_end, mixes = self._loads[8:]

        def step_ms(decodes, prompts):
            step = Step.of(decodes, prompt + output / 2, prompts, new, window, 1 + drafts)
            return sum(operator_ms(cost, step, ranks).values())

        chunks = np.ceil(new / budget)
        decode, mixed = step_ms(running, 0), step_ms(running - 1, 1 / chunks)
        tpot = decode / (1 + drafts * accepted) + mixes * (running - 1) / output * chunks * np.maximum(
            0, mixed - decode
        )
        burst = first_wave * (running - 1) / 2 * prompt / budget * step_ms(0, budget / prompt)
        queue = (asking / running - 1) * output * tpot
        ttft = (
            front_end * (cost.front_end + cost.front_end_token * prompt) / 1e6
            + decode
            + chunks * mixed
            + burst
            + queue
        )
        times = {"tpot": tpot, "ttft": ttft, "e2e": ttft + output * tpot}
        return (
            np.log(np.select([self._metrics == name for name in times], list(times.values()))) + self._offset
        )
