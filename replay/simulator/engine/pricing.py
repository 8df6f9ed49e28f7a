"""How long a step lasts, from the scheduler's sums and a StepCost.

Each operator is plain arithmetic, so that Python calls it too: with one step, or with arrays of them.
"""

import numpy as np

from tracefit.replay.core.compiled import inlined, shared
from tracefit.replay.simulator.engine.state import Record, Records, record
from tracefit.replay.simulator.step_cost import StepCost

_SHORTEST_STEP_NS = 1000  # so that no two tokens of a request share a microsecond
_COST = record(*((name, np.float64) for name in StepCost._fields))


def cost_record(*costs: StepCost) -> Records:
    """As compiled code takes them."""
    return np.array([tuple(cost) for cost in costs], _COST)


@shared
def visited_share(cost: Record, tokens: Record) -> Record:
    """The share of the busiest GPU's experts that a batch visits. Popular ones are hit again."""
    missed = np.exp(-cost.expert_evenness * np.log1p(cost.expert_rate * tokens / cost.expert_evenness))
    return np.minimum(1.0, 1 - missed + cost.expert_spread * np.sqrt(missed * (1 - missed)))


@shared
def roofline(read: Record, arithmetic: Record) -> Record:
    """Soft: near the ridge, neither hides the other fully."""
    return np.sqrt(read * read + arithmetic * arithmetic)


@shared
def dense_ns(cost: Record, step: Record) -> Record:
    return roofline(cost.dense_weights, cost.matrix_token * step.tokens)


@shared
def experts_ns(cost: Record, replica_tokens: Record) -> Record:
    """`replica_tokens` are those of all data-parallel ranks, which share their experts."""
    read = cost.expert_weights * visited_share(cost, replica_tokens)
    return roofline(read, cost.expert_token * replica_tokens) + cost.dispatch_token * replica_tokens


@shared
def attention_ns(cost: Record, step: Record) -> Record:
    decode = cost.context_token * step.context_tokens + cost.window_token * step.window_tokens
    prefill = cost.context_pair * step.context_pairs + cost.window_pair * step.window_pairs
    return decode + prefill + cost.state_sequence * step.sequences


@shared
def communication_ns(cost: Record, step: Record, replica_tokens: Record) -> Record:
    reducing = cost.link_token * step.tokens + cost.root_token * np.sqrt(step.tokens)
    return cost.link_fixed + reducing + cost.exchange_token * replica_tokens


@shared
def small_kernels_ns(cost: Record, step: Record) -> Record:
    return cost.fixed + cost.token * step.tokens


@shared
def sampling_ns(cost: Record, step: Record) -> Record:
    return cost.sequence * step.sequences


@shared
def drafting_ns(cost: Record, step: Record) -> Record:
    return cost.draft_fixed + cost.draft_token * step.tokens + cost.draft_sequence * step.sequences


@shared
def host_ns(cost: Record, step: Record) -> Record:
    """The host launches kernels while the GPU works, so this is a floor, and no term of the sum."""
    prefills = step.tokens > step.sequences * cost.tokens_a_decode
    graphed = np.maximum(cost.piecewise_floor * prefills, cost.decode_floor)
    return np.maximum(cost.eager_floor * (step.tokens > cost.graph_tokens), graphed)


@shared
def others_ns(cost: Record, step: Record, replica_tokens: Record) -> Record:
    """All but the matrix products and attention."""
    rest = small_kernels_ns(cost, step) + sampling_ns(cost, step) + drafting_ns(cost, step)
    return rest + communication_ns(cost, step, replica_tokens)


@inlined
def batch_ns(cost: Record, engine: Record, replica_tokens: int) -> float:
    """The part of the latest step that depends only on how many tokens and requests it has."""
    total: float = others_ns(cost, engine, replica_tokens)
    if cost.hard_ridge:
        read = cost.dense_weights + cost.expert_weights * visited_share(cost, replica_tokens)
        total += max(read, cost.matrix_token * engine.tokens)
    else:
        total += dense_ns(cost, engine) + (experts_ns(cost, replica_tokens) if cost.expert_weights else 0.0)
    return float(total)


@inlined
def duration_ns(cost: Record, engine: Record, batch: float) -> int:
    """How long the latest step lasts: its `batch_ns`, plus attention."""
    return max(int(max(batch + attention_ns(cost, engine), host_ns(cost, engine)) + 0.5), _SHORTEST_STEP_NS)
