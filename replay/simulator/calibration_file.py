"""Reading a calibration file. No other file knows its older formats."""

import json
import math
from dataclasses import replace
from pathlib import Path

from pydantic import ValidationError

from tracefit.replay.core.errors import InputError
from tracefit.replay.core.options import explain
from tracefit.replay.simulator.calibration import Calibration, Coefficients
from tracefit.replay.simulator.memory import GIB, MemoryBudget, activation_bytes, padding_bytes
from tracefit.replay.simulator.replica import Replica, fitted_excess
from tracefit.replay.simulator.step_cost import NS_PER_MS, NS_PER_US, StepCost
from tracefit.replay.simulator.step_time import gpu_cost

FORMAT_VERSION = 3
_LARGEST_BYTES = 2**22


def read_calibration(path: Path) -> Calibration:
    """Read and check a calibration file."""
    remedy = "Write one with `tracefit calibrate`."
    try:
        with path.open("rb") as file:
            content = json.loads(file.read(_LARGEST_BYTES))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read the calibration file {path}: {error}. {remedy}") from None
    found = content.get("format") if isinstance(content, dict) else None
    if isinstance(found, int) and found > FORMAT_VERSION:
        raise InputError(
            f"The calibration file {path} has format {found}, and this tracefit reads up to format "
            f"{FORMAT_VERSION}. Upgrade tracefit, or write it again with `tracefit calibrate`."
        )
    try:
        calibration = Calibration.model_validate(content)
    except ValidationError as error:
        raise InputError(f"{path} is not a calibration file ({explain(error)}). {remedy}") from None
    if older := {1: Format1Coefficients, 2: Format2Coefficients}.get(found or 1):
        coefficients = older(**calibration.coefficients.model_dump())
        return calibration.model_copy(update={"format": found or 1, "coefficients": coefficients})
    return calibration


class Format2Coefficients(Coefficients):
    """The coefficients that format 2 lacks have defaults that change nothing."""

    def timed_as(self, operator: str) -> str:
        return "experts_packed" if operator == "experts_mxfp4" else operator


class Format1Coefficients(Coefficients):
    """Format 1 was fitted under another formula, and no values of today's coefficients predict the same."""

    def cannot_price(self, features: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(name for name in features if name != "more than one machine")


@fitted_excess.register
def _earlier_excess(
    fitted: Format1Coefficients | Format2Coefficients, replica: Replica, estimate: MemoryBudget
) -> float:
    """Formats 1 and 2 counted no padding, encoder, graphs or compiling, and one size of NCCL's buffers."""
    budget, seqs = replica.batch_limits
    tensor = replica.parallel.tensor
    margin = max(0, 2 * GIB - (estimate.total - estimate.allowed)) if replica.version.keeps_margin else 0
    earlier = replace(
        estimate,
        weights=estimate.weights - padding_bytes(replica.served, replica.parallel),
        activations=activation_bytes(replica.model, tensor, seqs, budget, sorts_logits=False),
        overhead=(2.1 if tensor * replica.lockstep > 1 else 0.25) * GIB + margin,
    )
    return earlier.cache - estimate.cache


# Norms, residuals and routing read or write a token's hidden state about this often in a layer, and as often
# again for each expert that it visits. Tensor parallelism does not divide that work.
_HIDDEN_STATE_PASSES = 12
_EASILY_FILLED_TFLOPS = 300  # efficiency rises no further on slower GPUs, where it would pass 100%
_SYNCHRONOUS_HOST_MS = 0.3  # the scheduling that async hides behind the previous step


@gpu_cost.register
def _format_1_cost(fitted: Format1Coefficients, replica: Replica) -> StepCost:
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
