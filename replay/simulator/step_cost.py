"""The price list of a step. `step_time` fills it in, and `engine.pricing` applies it."""

from typing import NamedTuple

NS_PER_US, NS_PER_MS = 1e3, 1e6


class StepCost(NamedTuple):
    """Nanoseconds for each kind of work, on one GPU's way through all the layers."""

    fixed: float = 0.0
    dense_weights: float = 0.0  # to read them once
    matrix_token: float = 0.0  # their arithmetic, which overlaps with that
    expert_weights: float = 0.0  # to read all that the GPU holds
    expert_token: float = 0.0  # their arithmetic, likewise
    dispatch_token: float = 0.0  # to sort a token to its experts and back
    token: float = 0.0
    link_fixed: float = 0.0
    link_token: float = 0.0
    root_token: float = 0.0  # times the square root of the tokens: small messages do not fill a link
    exchange_token: float = 0.0  # between data-parallel ranks, for each token of any of them
    sequence: float = 0.0
    state_sequence: float = 0.0  # to read and write one request's recurrent state
    context_token: float = 0.0  # to decode over one token of the whole context
    window_token: float = 0.0  # and over one within `Model.window`
    context_pair: float = 0.0  # prefill attention between two tokens
    window_pair: float = 0.0
    draft_fixed: float = 0.0
    draft_token: float = 0.0
    draft_sequence: float = 0.0
    eager_floor: float = 0.0  # the host's time for a step outside CUDA graphs
    piecewise_floor: float = 0.0  # and for one with a prefill, whose attention runs outside them
    decode_floor: float = 0.0  # and for any other
    front_end: float = 0.0  # not part of the step: it delays what the client sees
    front_end_token: float = 0.0  # and so does this, for each token of the prompt
    transfer_fixed: float = 0.0  # nor are these: they move one request's cache from prefill to decode
    transfer_token: float = 0.0
    load_token: float = 0.0  # nor this: it brings an offloaded token back from the CPU
    load_window_token: float = 0.0  # and this, for one within `Model.window`
    # The rest are not times.
    expert_rate: float = 0.0  # minus the log of the chance that one token passes one expert by
    expert_evenness: float = 1e12
    expert_spread: float = 0.0  # how far the busiest GPU is above the mean, under expert parallelism
    graph_tokens: float = 0.0  # in the largest step that runs in CUDA graphs
    tokens_a_decode: float = 1.0
    hard_ridge: float = 0.0  # 1 if reading the weights and their arithmetic hide each other fully

    def scaled(self, factor: float) -> "StepCost":
        """Everything takes `factor` times as long."""
        times = self._fields.index("expert_rate")
        return StepCost(*(price * factor for price in self[:times]), *self[times:])


def linear_cost(step_ms: float, token_ms: float) -> StepCost:
    """A step lasts step_ms + token_ms × its tokens, with no other delay."""
    return StepCost(fixed=step_ms * NS_PER_MS, token=token_ms * NS_PER_MS)
