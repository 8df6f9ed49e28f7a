"""How long a step lasts, from the scheduler's sums and the prices of `step_time`."""

import math

import numpy as np

from tracefit.replay.simulator.engine.compiled import inlined
from tracefit.replay.simulator.engine.state import Record, Records, record
from tracefit.replay.simulator.step_time import StepCost

_SHORTEST_STEP_NS = 1000  # so that no two tokens of a request share a microsecond


def cost_record(cost: StepCost) -> Records:
    """`cost` as compiled code takes it: an array of one record."""
    return np.array([tuple(cost)], record(*((name, np.float64) for name in StepCost._fields)))


@inlined
def batch_ns(cost: Record, engine: Record, replica_tokens: int) -> float:
    """The part of the latest step that depends only on how many tokens and requests it has.

    `replica_tokens` are those of all data-parallel ranks, which share their experts.
    """
    reading = cost.dense_weights
    if cost.expert_weights:
        reading += cost.expert_weights * (1 - math.exp(cost.expert_log_miss * replica_tokens))
    matrices = max(reading, cost.matrix_token * engine.tokens)
    others = cost.token * engine.tokens + cost.root_token * math.sqrt(engine.tokens)
    total: float = cost.fixed + matrices + others + cost.sequence * engine.sequences
    return total


@inlined
def duration_ns(cost: Record, engine: Record, batch: float) -> int:
    """How long the latest step lasts: its `batch_ns`, plus attention."""
    reading = cost.context_token * engine.context_tokens + cost.window_token * engine.window_tokens
    prefill = cost.context_pair * engine.context_pairs + cost.window_pair * engine.window_pairs
    return max(int(batch + reading + prefill + 0.5), _SHORTEST_STEP_NS)
