"""How far a simulated figure can be trusted: its range, and what that rests on."""

from typing import Any

from tracefit.replay.models.finding import built_in_models
from tracefit.replay.simulator.calibration import Ranges, built_in
from tracefit.replay.simulator.deployment import Deployment


def outside_tested(deployment: Deployment, longest_prompt: int, largest_batch: int) -> list[str]:
    """The ways in which this case goes beyond the measurements behind its coefficients."""
    if deployment.fixed_step_time or deployment.gpu is None:
        return []
    model, gpu, tested = deployment.model.name, deployment.gpu.name, deployment.fit.tested
    if deployment.calibrated:
        tested = tuple(case for case in tested if (case.model, case.gpu) == (model, gpu))
    most_prompt = max((case.longest_prompt for case in tested), default=0)
    most_batch = max((case.largest_batch for case in tested), default=0)
    cases = {
        f"the GPU {gpu}": all(case.gpu != gpu for case in tested),
        f"the model {model}": all(case.model != model for case in tested),
        f"tensor parallelism {deployment.tensor_parallel}": all(
            deployment.tensor_parallel not in case.tensor_parallel for case in tested
        ),
        f"{deployment.weights.bits:.0f}-bit weights": all(
            deployment.weights.bits not in case.weight_bits for case in tested
        ),
        # Step time is smooth in these two, so a little beyond the data is no leap.
        f"prompts over {most_prompt:,} tokens": longest_prompt > 1.5 * most_prompt,
        f"batches over {most_batch:,} requests": largest_batch > 1.5 * most_batch,
    }
    return [case for case, outside in cases.items() if outside]


def ranges_of(deployment: Deployment) -> Ranges:
    """Measured ÷ predicted. A calibration's narrow range holds only for the split and format that it saw."""
    if deployment.fixed_step_time:
        return Ranges(tpot=(1, 1), ttft=(1, 1))
    own = deployment.fit.ranges
    if not deployment.calibrated or not outside_tested(deployment, 0, 0):
        return own
    usual = built_in().ranges
    return Ranges(
        tpot=(min(own.tpot[0], usual.tpot[0]), max(own.tpot[1], usual.tpot[1])),
        ttft=(min(own.ttft[0], usual.ttft[0]), max(own.ttft[1], usual.ttft[1])),
    )


def describe(deployment: Deployment, longest_prompt: int, largest_batch: int) -> dict[str, Any]:
    """The `prediction` of a simulated run. Multiply a latency by the two factors to get its range."""
    ranges, model = ranges_of(deployment), deployment.model
    calibrated = deployment.calibrated and not deployment.fixed_step_time
    return {
        "basis": "given step time"
        if deployment.fixed_step_time
        else "calibrated"
        if calibrated
        else "built-in",
        "calibrated": calibrated,
        "tpot_low": ranges.tpot[0],
        "tpot_high": ranges.tpot[1],
        "ttft_low": ranges.ttft[0],
        "ttft_high": ranges.ttft[1],
        "outside_tested": outside_tested(deployment, longest_prompt, largest_batch),
        # What a real server may call them, so that SQL can find the runs that this one predicts.
        "model_names": [
            name.lower() for name in (model.name, *built_in_models().get(model.name, {}).get("ids", ()))
        ],
        "gpu_names": deployment.gpu.spellings if deployment.gpu else [],
    }
