"""The step time that calibrations of format 1 were fitted under, so that they predict as they did."""

import math

from tracefit.replay.simulator.coefficients import Coefficients
from tracefit.replay.simulator.replica import Replica
from tracefit.replay.simulator.step_cost import NS_PER_MS, NS_PER_US, StepCost

# Norms, residuals and routing read or write a token's hidden state about this often in a layer, and as often
# again for each expert that it visits. Tensor parallelism does not divide that work.
_HIDDEN_STATE_PASSES = 12
_EASILY_FILLED_TFLOPS = 300  # efficiency rises no further on slower GPUs, where it would pass 100%
_SYNCHRONOUS_HOST_MS = 0.3  # the scheduling that async hides behind the previous step


def format_1_cost(replica: Replica, fitted: Coefficients) -> StepCost:
    """In format 1 the coefficients are whole efficiencies, and a step is one roofline."""
    model, gpu, gpus = replica.served, replica.gpu, replica.parallel.tensor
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
    latency = fitted.all_reduce_us * NS_PER_US * math.log2(gpus)

    work = [(group.count, group.layer.work(replica.shard)) for group in model.groups]
    read = byte * fitted.kv_read_factor
    host_ms = 0 if replica.scheduler.async_scheduling else _SYNCHRONOUS_HOST_MS
    return StepCost(
        fixed=model.layers * fitted.layer_us * NS_PER_US + host_ms * NS_PER_MS,
        dense_weights=(dense_bytes + 2 * model.head_params) / gpus * byte,
        expert_weights=expert_bytes / gpus * byte,
        hard_ridge=1,
        expert_rate=-math.log(max(1 - routed_share, 1e-9)),
        matrix_token=2 * active_params / gpus * matrix_flop,
        token=fitted.token_factor * passes * state_bytes / gpu.bandwidth_gb_s + all_reduces * on_the_link,
        root_token=all_reduces * math.sqrt(on_the_link * latency),
        sequence=fitted.sequence_us * NS_PER_US,
        context_token=read * sum(n * each.context.read_bytes for n, each in work),
        window_token=read * sum(n * each.window.read_bytes for n, each in work),
        context_pair=flop * sum(n * each.context.prefill_flops for n, each in work),
        window_pair=flop * sum(n * each.window.prefill_flops for n, each in work),
        front_end=fitted.front_end_ms * NS_PER_MS,
    )
