"""The options that describe a simulated deployment, shared by `simulate`, `emulate`, `kv` and `plan`."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from tracefit.replay.simulator.flags import EngineFlags

if TYPE_CHECKING:
    from tracefit.replay.simulator.deployment import Deployment


@Parameter(name="*", group="The model and the GPU")
@dataclass(frozen=True)
class Hardware:
    model: str | None = None
    """A built-in name such as llama-3.1-8b, a Hugging Face id, or a config.json."""
    serve: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None
    """Your own "vllm serve MODEL ..." line, for the model and the flags. A flag beside it overrides it."""
    gpu: str | None = None
    """A built-in name such as H100-SXM, or an entry of the GPU file."""
    gpu_file: Path | None = None
    """A TOML file with your own GPUs and prices."""
    calibration: Path | None = None
    """A file from `tracefit calibrate`."""

    def deployment(self, flags: dict[str, Any], *, check: bool = True) -> "Deployment":
        from tracefit.replay.deployment.serve_line import read_line
        from tracefit.replay.simulator.deployment import Deployment

        return Deployment.from_flags(
            self.model,
            self.gpu,
            flags,
            calibration=self.calibration,
            gpu_file=self.gpu_file,
            check=check,
            serve=read_line(self.serve or ""),
        )


EngineOptions = Annotated[
    EngineFlags,
    Parameter(name="*", group="vLLM's flags", negative=None, negative_none=(), negative_iterable=()),
]
VLLM_DEFAULTS, NO_HARDWARE = EngineFlags(), Hardware()
