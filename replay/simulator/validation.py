"""Checking a description: what it leaves unknown, what the simulator lacks, and what to know of it."""

import re

from tracefit.replay.core.diagnostic import Diagnostic
from tracefit.replay.core.errors import InputError
from tracefit.replay.deployment.flags import flag
from tracefit.replay.deployment.models.finding import looks_quantized
from tracefit.replay.runs import diagnostics
from tracefit.replay.simulator.replica import Replica
from tracefit.replay.simulator.startup import of_length

_TUNING_VARIABLE = re.compile(
    r"(?!VLLM_(LOG|NO_USAGE|SERVER_DEV|CACHE|HOST_IP|ENGINE_READY))(VLLM|NCCL|PYTORCH)_"
)


def check_complete(replica: Replica) -> None:
    """Refuse a description that leaves the step time or the cache size unknown."""
    flags, assumed = replica.flags, replica.assumptions
    sized = flags.num_gpu_blocks_override or flags.kv_cache_memory_bytes
    if replica.gpu is None and not (replica.fixed_step_time and sized):
        raise InputError(
            "Name a GPU, such as --gpu H100-SXM. It can be left out only when --step-ms gives the step "
            "time and --num-gpu-blocks-override the cache size."
        )
    if replica.fixed_step_time and not (assumed.step_ms or assumed.token_ms):
        raise InputError("A step cannot take no time. Set --step-ms or --token-ms above 0.")
    if assumed.acceptance_rate is not None and not replica.speculation:
        raise InputError("An acceptance rate needs --speculative-config. Add it, or drop the rate.")
    if assumed.kv_offloading_gb_s and not replica.offload_gib:
        raise InputError("--kv-offloading-gb-s needs --kv-offloading-size. Add it, or drop the speed.")


def check_runnable(replica: Replica) -> None:
    """Refuse what can be sized but not timed."""
    if replica.speculation and replica.assumptions.acceptance_rate is None:
        raise InputError(
            "How many draft tokens are accepted depends on your traffic. Give --acceptance-rate, such as "
            "the acceptance_rate of a measured run; `simulate --acceptance-from RUN` reads it for you."
        )
    if reason := replica.offload_gib and why_no_offload(replica):
        raise InputError(f"{reason} Drop the offload, or measure it on a real server.")


def why_no_offload(replica: Replica) -> str | None:
    """None if CPU offload can be simulated for it."""
    config = replica.scheduler
    if any(spec.kind == "state" for spec in replica.model.caches(replica.shard)):
        return "CPU offload is not simulated for a model with a recurrent state."
    if not config.enable_prefix_caching:
        return "CPU offload is not simulated without prefix caching."
    return None


def cautions(replica: Replica) -> list[Diagnostic]:
    """What to know of a replica that vLLM would start."""
    found, longest = [of_length(replica)], replica.scheduler.max_model_len
    if replica.model.max_len >= longest > replica.model.stated_len and not replica.version.yarn_extends:
        found.append(diagnostics.YARN_NEEDS_LENGTH(stated=replica.model.stated_len, max_model_len=longest))
    if replica.calibration and not replica.calibrated and not replica.fixed_step_time:
        pairs = ", ".join(f"{tested.model} on {tested.gpu}" for tested in replica.calibration.tested)
        if unpriced := replica.calibration.coefficients.cannot_price(replica.features):
            pairs += f", without {' or '.join(unpriced)}"
        found.append(diagnostics.CALIBRATION_FOR_OTHERS(covered=pairs))
    if replica.calibrated and not replica.fit.measured:
        found.append(diagnostics.CALIBRATION_NOT_MEASURED(calibration="The calibration"))
    if looks_quantized(replica.model) and not replica.flags.quantization:
        found.append(diagnostics.QUANTIZATION_ASSUMED(model=replica.model.name))
    tuning = [f"--{n.replace('_', '-')}" for n in replica.line.flags if flag(n).effect == "kernel_tuning"]
    if tuning := tuning + [name for name in replica.line.env if _TUNING_VARIABLE.match(name)]:
        found.append(diagnostics.KERNEL_TUNING(flags=", ".join(tuning)))
    return [warning for warning in found if warning]
