"""How long a step lasts: a physical model of the GPU's work, with a few fitted coefficients.

`step_cost` turns the architecture, the data sheet and the coefficients into a price for each kind of work.
`engine.clock.duration_ns` adds those up for one step.
"""

import math
from typing import NamedTuple

from pydantic import Field

from tracefit.replay.simulator.architecture import Model, WeightFormat
from tracefit.replay.simulator.gpus import Gpu
from tracefit.replay.workload.options import Options

_NS_PER_US, _NS_PER_MS = 1e3, 1e6


class Coefficients(Options):
    """What the data sheet cannot tell. The built-in values are in coefficients.json."""

    bandwidth_efficiency: float = Field(ge=1e-4, le=100)
    """The share of peak memory bandwidth reached when reading weights and the KV cache."""
    flops_efficiency: float = Field(ge=1e-4, le=100)
    """The share of peak arithmetic reached in matrix products and attention."""
    layer_us: float = Field(gt=0, le=1e6)
    """The fixed cost of a step, for each layer."""
    all_reduce_us: float = Field(gt=0, le=1e6)
    """The latency of one all-reduce, for each doubling of the GPUs."""
    sequence_us: float = Field(gt=0, le=1e6)
    """The cost of each request in a step: sampling and bookkeeping."""
    front_end_ms: float = Field(gt=0, le=1e6)
    """The delay of the API server and the network, in and out together."""


class StepCost(NamedTuple):
    """Nanoseconds for each kind of work in a step."""

    fixed: float = 0.0
    dense_weights: float = 0.0  # to read them once
    expert_weights: float = 0.0  # to read all of them
    expert_log_miss: float = 0.0  # log of the chance that one token passes one expert by
    matrix_token: float = 0.0  # overlaps with reading the weights
    token: float = 0.0
    sequence: float = 0.0
    context_token: float = 0.0  # to read one token's KV in the full-attention layers
    window_token: float = 0.0  # and in the sliding-window layers
    context_pair: float = 0.0  # prefill attention between two tokens
    window_pair: float = 0.0
    front_end: float = 0.0  # not part of the step: it delays what the client sees


def linear_cost(step_ms: float, token_ms: float) -> StepCost:
    """A step lasts step_ms + token_ms × its tokens, with no other delay."""
    return StepCost(fixed=step_ms * _NS_PER_MS, token=token_ms * _NS_PER_MS)


def step_cost(
    model: Model,
    weights: WeightFormat,
    kv_bytes: int,
    gpu: Gpu,
    gpus: int,
    asynchronous: bool,
    fitted: Coefficients,
) -> StepCost:
    """The prices of work for `model` split over `gpus` GPUs."""
    byte = 1 / (gpu.bandwidth_gb_s * fitted.bandwidth_efficiency)
    flop = 1 / (gpu.tflops * 1e3 * fitted.flops_efficiency)
    matrix_flop = flop * gpu.tflops / gpu.tflops_fp8 if weights.fast_arithmetic and gpu.tflops_fp8 else flop
    dense_bytes, expert_bytes = model.layer_bytes(weights)
    routed_share = model.experts_per_token / model.experts if model.experts else 0.0
    active_params = model.dense_params + model.expert_params * routed_share
    all_reduces = 2 * model.layers
    sent_bytes = all_reduces * 2 * model.hidden * 2 * (gpus - 1) / gpus  # a ring, for each token
    layer_kv = model.kv_values_per_gpu(gpus) * kv_bytes * byte
    layer_pair = 4 * model.heads * model.head_dim / gpus * flop
    full_layers = model.layers - model.window_layers
    fixed_us = model.layers * fitted.layer_us + all_reduces * math.log2(gpus) * fitted.all_reduce_us
    return StepCost(
        fixed=fixed_us * _NS_PER_US + (0 if asynchronous else 1.3e6),
        dense_weights=(dense_bytes + 2 * model.head_params) / gpus * byte,
        expert_weights=expert_bytes / gpus * byte,
        expert_log_miss=math.log(max(1 - routed_share, 1e-9)),
        matrix_token=2 * active_params / gpus * matrix_flop,
        token=sent_bytes / gpu.link_gb_s,
        sequence=fitted.sequence_us * _NS_PER_US,
        context_token=full_layers * layer_kv,
        window_token=model.window_layers * layer_kv,
        context_pair=full_layers * layer_pair,
        window_pair=model.window_layers * layer_pair,
        front_end=fitted.front_end_ms * _NS_PER_MS,
    )
