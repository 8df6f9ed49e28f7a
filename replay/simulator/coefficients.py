"""The few fitted numbers behind step times."""

from pydantic import Field

from tracefit.replay.core.options import Options


class Coefficients(Options):
    """What neither data sheets nor operator timings tell. The built-in values are in coefficients.json."""

    bandwidth_efficiency: float = Field(ge=1e-5, le=1e3)
    """Scales the share of peak bandwidth that each operator reaches when it is timed alone."""
    flops_efficiency: float = Field(ge=1e-5, le=1e3)
    """Likewise for arithmetic."""
    flops_falloff: float = Field(gt=0, le=1)
    """Faster GPUs are harder to keep full: arithmetic efficiency goes as the peak to minus this power."""
    expert_slowdown: float = Field(ge=1e-3, le=1e3)
    """Scales the time that experts take for each token."""
    layer_us: float = Field(gt=0, le=1e6)
    """The small kernels of a layer, such as norms and position encoding."""
    all_reduce_us: float = Field(gt=0, le=1e6)
    """An all-reduce whose bytes need t on the link takes √(t × this × log2 of the GPUs) longer."""
    sequence_us: float = Field(gt=0, le=1e6)
    """The cost of each request in a step: sampling and bookkeeping."""
    front_end_ms: float = Field(gt=0, le=1e6)
    """The delay of the API server and the network, in and out together."""
    prompt_token_us: float = Field(default=1e-3, gt=0, le=1e4)
    """What each token of the prompt adds to that delay, to be sent and tokenized."""
    kv_read_factor: float = Field(default=1, ge=1e-4, le=1e4)
    """Scales the time to read the KV cache."""
    token_factor: float = Field(default=1, ge=1e-4, le=1e4)
    """Scales the passes over each token's hidden state."""
    launch_factor: float = Field(default=1, ge=1e-4, le=1e4)
    """Scales the fixed time that each operator takes when it is timed alone."""
    expert_evenness: float = Field(default=1, ge=1e-2, le=1e4)
    """The shape of the gamma distribution of the experts' popularity. The larger, the more even."""
    host_layer_us: float = Field(default=1, gt=0, le=1e6)
    """What the host takes to launch a layer without CUDA graphs."""
    piecewise_share: float = Field(default=0.5, gt=0, le=1)
    """What is left of that in a graphed step with a prefill, whose attention runs outside the graphs."""
    scheduling_us: float = Field(default=300, gt=0, le=1e6)
    """The host's work between steps, which async scheduling hides."""

    def cannot_price(self, features: tuple[str, ...]) -> tuple[str, ...]:
        """The features of a replica for which these coefficients have no prices."""
        return ()
