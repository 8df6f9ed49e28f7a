"""Where a step's time goes, by operator."""

from typing import Any, NamedTuple

import numpy as np

from tracefit.replay.simulator.engine import pricing
from tracefit.replay.simulator.fleet import Fleet
from tracefit.replay.simulator.step_cost import NS_PER_MS


class Step(NamedTuple):
    """The scheduler's sums for one step. Each is a number, or an array for as many steps."""

    tokens: Any
    sequences: Any
    context_tokens: Any
    window_tokens: Any
    context_pairs: Any
    window_pairs: Any

    @classmethod
    def of(cls, decodes: Any, context: Any, prompts: Any, prompt: Any, window: Any, each: Any = 1) -> "Step":
        """`decodes` requests with `context` tokens so far take `each` more, beside whole `prompts`."""
        near, start = np.minimum(context, window), np.minimum(prompt, window)
        checked = decodes * (each > 1) * each
        return cls(
            tokens=decodes * each + prompts * prompt,
            sequences=decodes + prompts,
            context_tokens=decodes * context + prompts * prompt,
            window_tokens=decodes * near + prompts * start,
            context_pairs=checked * context + prompts * prompt * (prompt + 1) / 2,
            window_pairs=checked * near + prompts * start * (prompt - (start - 1) / 2),
        )


def operator_ms(cost: Any, step: Step, ranks: Any = 1) -> dict[str, Any]:
    """Each operator's time. `cost` is a StepCost or records of them; `ranks` all have this same step."""
    tokens = step.tokens * ranks
    dense, experts = pricing.dense_ns(cost, step), pricing.experts_ns(cost, tokens)
    hidden = np.maximum(cost.dense_weights, cost.matrix_token * step.tokens - experts)
    times = {
        "dense matrices": np.where(cost.hard_ridge, hidden, dense),
        "experts": experts,
        "attention": pricing.attention_ns(cost, step),
        "communication": pricing.communication_ns(cost, step, tokens),
        "small kernels and launches": pricing.small_kernels_ns(cost, step),
        "sampling": pricing.sampling_ns(cost, step),
        "drafting": pricing.drafting_ns(cost, step),
    }
    times["waiting for the host"] = np.maximum(0, pricing.host_ns(cost, step) - sum(times.values()))
    return {name: time / NS_PER_MS for name, time in times.items()}


def typical_steps(fleet: Fleet, batch: float, prompt: float, output: float) -> dict[str, Any]:
    """A step in which `batch` requests decode, and one in which a prompt, or what fits of it, joins them."""
    config, decodes = fleet.replica.scheduler, max(1, round(batch))
    each, steps = 1 + config.num_speculative_tokens, {}
    chunk = max(1, min(round(prompt), config.max_num_batched_tokens - decodes * each))
    for name, prompts in (("decode", 0), ("prefill", 1)):
        step = Step.of(decodes, round(prompt + output / 2), prompts, chunk, fleet.replica.model.window, each)
        times = operator_ms(fleet.step_costs()[0], step, fleet.replica.parallel.data)
        steps[name] = {
            "tokens": step.tokens,
            "requests": step.sequences,
            "context_tokens": int(step.context_tokens),
            "operator_ms": {operator: float(time) for operator, time in times.items()},
        }
    return steps
