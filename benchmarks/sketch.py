"""A closed form of many cases at once, which tells a fit which way to go at a thousandth of the cost.

It gives only the change with the coefficients. The level comes from simulating every case, at `anchor`.
"""

import numpy as np

from tracefit.replay.simulator.engine.pricing import cost_record
from tracefit.replay.simulator.operators import Step, operator_ms


def _load(case) -> tuple[float, ...]:
    fleet, traffic = case.fleet.with_cache(case.kv_tokens), case.traffic
    config, parallel = fleet.replica.scheduler, fleet.replica.parallel
    prompt, output, count = traffic.prompt.mean(), traffic.output.mean(), len(traffic.prompt)
    clients = min(case.load.concurrency or count, count)
    asking = max(1, clients / parallel.data / fleet.replicas)
    running = max(1, min(asking, config.max_num_seqs, fleet.replica.kv_tokens / (prompt + output / 2)))
    budget, window = config.max_num_batched_tokens, fleet.replica.model.window
    return prompt, output, asking, running, clients / count, budget, window, parallel.data, case.front_end


class Sketch:
    """Stands for `cases` in a `Problem`."""

    def __init__(self, cases) -> None:
        self.cases, self.observed = cases, [each for case in cases for each in case.observed]
        keys = [
            (c.fleet.replica.model.name, c.fleet.replica.gpu.name, str(c.fleet.replica.serve_line))
            for c in cases
        ]
        keys = [(*key, case.fleet.replica.vllm_version) for key, case in zip(keys, cases, strict=True)]
        self._fleets = dict(zip(keys, (case.fleet for case in cases), strict=True))
        rows = np.repeat(np.arange(len(cases)), [len(case.observed) for case in cases])
        self._which = np.array([list(self._fleets).index(key) for key in keys])[rows]
        self._loads = np.array([_load(case) for case in cases], float)[rows].T
        self._metrics = np.array([each.metric for each in self.observed])
        self._offset = 0.0

    def anchor(self, coefficients) -> None:
        simulated = np.concatenate([case.errors(coefficients) for case in self.cases])
        self._offset += simulated - self.errors(coefficients)

    def errors(self, coefficients) -> np.ndarray:
        costs = cost_record(*(each.cost_with(coefficients) for each in self._fleets.values()))
        cost = costs[self._which].view(np.recarray)
        prompt, output, asking, running, first_wave, budget, window, ranks, front_end = self._loads

        def step_ms(decodes, prompts):
            step = Step.of(decodes, prompt + output / 2, prompts, prompt, window)
            return sum(operator_ms(cost, step, ranks).values())

        chunks = np.ceil(prompt / budget)
        decode, mixed = step_ms(running, 0), step_ms(running - 1, 1 / chunks)
        tpot = decode + (running - 1) / output * chunks * np.maximum(0, mixed - decode)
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
