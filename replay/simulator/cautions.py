"""What to know of a deployment that vLLM would start."""

import re
from typing import TYPE_CHECKING

from tracefit.replay.core.diagnostic import Diagnostic
from tracefit.replay.deployment.flags import flag
from tracefit.replay.deployment.models.finding import looks_quantized
from tracefit.replay.runs import diagnostics
from tracefit.replay.simulator import refusals

if TYPE_CHECKING:
    from tracefit.replay.simulator.deployment import Deployment

_TUNING_VARIABLE = re.compile(
    r"(?!VLLM_(LOG|NO_USAGE|SERVER_DEV|CACHE|HOST_IP|ENGINE_READY))(VLLM|NCCL|PYTORCH)_"
)


def about(deployment: "Deployment") -> list[Diagnostic]:
    found, longest = [refusals.of_length(deployment)], deployment.scheduler.max_model_len
    if (
        deployment.model.max_len >= longest > deployment.model.stated_len
        and not deployment.version.yarn_extends
    ):
        found.append(diagnostics.YARN_NEEDS_LENGTH(stated=deployment.model.stated_len, max_model_len=longest))
    if deployment.calibration and not deployment.calibrated and not deployment.fixed_step_time:
        pairs = ", ".join(f"{tested.model} on {tested.gpu}" for tested in deployment.calibration.tested)
        if deployment.calibration.format == 1 and deployment.features:
            pairs += f", without {' or '.join(deployment.features)}"
        found.append(diagnostics.CALIBRATION_FOR_OTHERS(covered=pairs))
    if deployment.calibrated and not deployment.fit.measured:
        found.append(diagnostics.CALIBRATION_NOT_MEASURED(calibration="The calibration"))
    if looks_quantized(deployment.model) and not deployment.flags.quantization:
        found.append(diagnostics.QUANTIZATION_ASSUMED(model=deployment.model.name))
    tuning = [f"--{n.replace('_', '-')}" for n in deployment.line.flags if flag(n).effect == "kernel_tuning"]
    if tuning := tuning + [name for name in deployment.line.env if _TUNING_VARIABLE.match(name)]:
        found.append(diagnostics.KERNEL_TUNING(flags=", ".join(tuning)))
    return [warning for warning in found if warning]
