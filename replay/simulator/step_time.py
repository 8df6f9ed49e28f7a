"""How long a step lasts: a physical model of the GPU's work, with a few fitted coefficients.

`step_cost` turns the architecture, the data sheet and the coefficients into a price for each kind of work.
`engine.clock` adds those up for one step.
"""

import math
from typing import TYPE_CHECKING, NamedTuple

from pydantic import Field

from tracefit.replay.workload.options import Options

if TYPE_CHECKING:
    from tracefit.replay.simulator.deployment import Deployment

_NS_PER_US, _NS_PER_MS = 1e3, 1e6
# Norms, residuals and routing read or write a token's hidden state about this often in a layer, and as often
# again for each expert that it visits. Tensor parallelism does not divide that work.
_HIDDEN_STATE_PASSES = 12
_EASILY_FILLED_TFLOPS = 300  # efficiency rises no further on slower GPUs, where it would pass 100%
_SYNCHRONOUS_HOST_MS = 0.3  # the scheduling that async hides behind the previous step


class Coefficients(Options):
    """What the data sheet cannot tell. The built-in values are in coefficients.json."""

    bandwidth_efficiency: float = Field(ge=1e-5, le=1e3)
    """The share of peak memory bandwidth reached when reading weights and the KV cache."""
    flops_efficiency: float = Field(ge=1e-5, le=1e3)
    """The share of peak arithmetic reached in matrix products and attention, on a GPU of 1,000 TFLOPS."""
    flops_falloff: float = Field(gt=0, le=1)
    """Faster GPUs are harder to fill: the efficiency goes as the peak to minus this power."""
    expert_slowdown: float = Field(ge=1e-3, le=1e3)
    """How much slower the matrix products of a mixture of experts are, for the same arithmetic."""
    layer_us: float = Field(gt=0, le=1e6)
    """The fixed cost of a step, for each layer."""
    all_reduce_us: float = Field(gt=0, le=1e6)
    """An all-reduce whose bytes need t on the link takes t + √(t × this × log2 of the GPUs)."""
    sequence_us: float = Field(gt=0, le=1e6)
    """The cost of each request in a step: sampling and bookkeeping."""
    front_end_ms: float = Field(gt=0, le=1e6)
    """The delay of the API server and the network, in and out together."""
    kv_read_factor: float = Field(default=1, ge=1e-4, le=1e4)
    """Scales the time to read the KV cache. It is 1 in the built-in fit; only a calibration moves it."""
    token_factor: float = Field(default=1, ge=1e-4, le=1e4)
    """Scales the passes over each token's hidden state, likewise."""


class StepCost(NamedTuple):
    """Nanoseconds for each kind of work in a step."""

    fixed: float = 0.0
    dense_weights: float = 0.0  # to read them once
    expert_weights: float = 0.0  # to read all of them
    expert_log_miss: float = 0.0  # log of the chance that one token passes one expert by
    matrix_token: float = 0.0  # overlaps with reading the weights
    token: float = 0.0
    root_token: float = 0.0  # times the square root of the tokens: small messages do not fill a link
    sequence: float = 0.0
    context_token: float = 0.0  # to read one token's KV in the full-attention layers
    window_token: float = 0.0  # and in the sliding-window layers
    context_pair: float = 0.0  # prefill attention between two tokens
    window_pair: float = 0.0
    front_end: float = 0.0  # not part of the step: it delays what the client sees
    transfer_fixed: float = 0.0  # nor are these: they move one request's cache from prefill to decode
    transfer_token: float = 0.0

    def scaled(self, factor: float) -> "StepCost":
        """Everything takes `factor` times as long."""
        return StepCost(*(price * factor for price in self))._replace(expert_log_miss=self.expert_log_miss)


def linear_cost(step_ms: float, token_ms: float) -> StepCost:
    """A step lasts step_ms + token_ms × its tokens, with no other delay."""
    return StepCost(fixed=step_ms * _NS_PER_MS, token=token_ms * _NS_PER_MS)


def step_cost(deployment: "Deployment", fitted: Coefficients) -> StepCost:
    """The prices of work on one engine."""
    model, gpu, gpus = deployment.served, deployment.gpu, deployment.parallel.tensor
    assert gpu
    byte = 1 / (gpu.bandwidth_gb_s * fitted.bandwidth_efficiency)
    falloff = (max(gpu.tflops, _EASILY_FILLED_TFLOPS) / 1000) ** fitted.flops_falloff
    flop = falloff / (gpu.tflops * 1e3 * fitted.flops_efficiency)
    matrix_flop = flop * (fitted.expert_slowdown if model.experts else 1)
    if model.weights.arithmetic < 16 and gpu.tflops_fp8:
        matrix_flop *= gpu.tflops / gpu.tflops_fp8
    expert_bytes = sum(n * m.params * each.bits / 8 for n, m, each in model.matrices() if m.routed)
    dense_bytes, routed_share = model.layer_bytes - expert_bytes, model.routed_share
    active_params = sum(n * m.params * (routed_share if m.routed else 1) for n, m, _ in model.matrices())

    state_bytes = 2 * model.hidden
    passes = model.layers * _HIDDEN_STATE_PASSES * (1 + model.experts * routed_share)
    all_reduces = 2 * model.layers
    on_the_link = state_bytes * 2 * (gpus - 1) / gpus / gpu.link_gb_s  # one token of a ring all-reduce
    latency = fitted.all_reduce_us * _NS_PER_US * math.log2(gpus)

    work = [(group.count, group.layer.work(deployment.shard)) for group in model.groups]
    read = byte * fitted.kv_read_factor
    host_ms = 0 if deployment.scheduler.async_scheduling else _SYNCHRONOUS_HOST_MS
    return StepCost(
        fixed=model.layers * fitted.layer_us * _NS_PER_US + host_ms * _NS_PER_MS,
        dense_weights=(dense_bytes + 2 * model.head_params) / gpus * byte,
        expert_weights=expert_bytes / gpus * byte,
        expert_log_miss=math.log(max(1 - routed_share, 1e-9)),
        matrix_token=2 * active_params / gpus * matrix_flop,
        token=fitted.token_factor * passes * state_bytes / gpu.bandwidth_gb_s + all_reduces * on_the_link,
        root_token=all_reduces * math.sqrt(on_the_link * latency),
        sequence=fitted.sequence_us * _NS_PER_US,
        context_token=read * sum(n * each.context.read_bytes for n, each in work),
        window_token=read * sum(n * each.window.read_bytes for n, each in work),
        context_pair=flop * sum(n * each.context.prefill_flops for n, each in work),
        window_pair=flop * sum(n * each.window.prefill_flops for n, each in work),
        front_end=fitted.front_end_ms * _NS_PER_MS,
    )
