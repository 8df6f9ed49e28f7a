"""The candidates of a plan: GPU × tensor parallelism × precision × max_num_seqs × token budget."""

import itertools
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tracefit.analysis.planning.question import Question
from tracefit.replay.errors import InputError
from tracefit.replay.simulator.architecture import SIXTEEN_BIT, Model
from tracefit.replay.simulator.calibration import Calibration, read_calibration
from tracefit.replay.simulator.deployment import TENSOR_PARALLEL_SIZES, Deployment
from tracefit.replay.simulator.flags import EngineFlags, from_words, to_words
from tracefit.replay.simulator.gpus import EXAMPLE_PRICE, Gpu, gpu_named, known_gpus
from tracefit.replay.simulator.models import find_model

SEATS = (32, 64, 128, 256, 512)
BUDGETS = (1024, 2048, 8192, 16_384)
_SHORTEST_MAX_MODEL_LEN = 4096
_SIMULATOR_ONLY = ("vllm_version", "step_ms", "token_ms", "replicas", "routing")
# Candidates take today's other flags, so that only the search tells them from today's fleet.
_NOT_INHERITED = (
    "replicas", "tensor_parallel_size", "max_num_seqs", "max_num_batched_tokens", "num_gpu_blocks_override",
    "kv_cache_memory_bytes",
)  # fmt: skip
_FLEET = re.compile(r"\s*(\d{1,4})\s*[xX×]\s*(\S.*?)(\s+-.*)?", re.DOTALL)


@dataclass(frozen=True)
class Space:
    """What a question leaves open, with its names looked up."""

    model: Model
    gpus: list[Gpu]
    pinned: EngineFlags
    calibrations: list[Calibration]
    lower_precision: bool
    current: Deployment | None = None

    @property
    def max_model_len(self) -> int:
        """The longest request that any candidate could take."""
        asked = self.pinned.max_model_len
        return min(asked, self.model.max_len) if isinstance(asked, int) else self.model.max_len

    @property
    def tensor_parallel_sizes(self) -> tuple[int, ...]:
        return (
            (self.pinned.tensor_parallel_size,) if self.pinned.tensor_parallel_size else TENSOR_PARALLEL_SIZES
        )

    def deployment(self, gpu: Gpu, flags: EngineFlags) -> Deployment:
        own = next((each for each in self.calibrations if each.covers(self.model.name, gpu.name)), None)
        return Deployment(self.model, gpu, flags, own)

    def candidates(self, gpu: Gpu, tensor_parallel: int, longest_request: int) -> Iterator[Deployment]:
        """Whether or not vLLM would start them."""
        pinned, base = self.pinned, self.deployment(gpu, self.pinned)
        # The next power of two leaves room for a longer request than any in the trace.
        roomy = min(max(_SHORTEST_MAX_MODEL_LEN, 1 << (longest_request - 1).bit_length()), self.model.max_len)
        length = pinned.max_model_len if isinstance(pinned.max_model_len, int) else roomy
        least_budget = length if pinned.enable_chunked_prefill is False else pinned.max_num_seqs or 1
        budgets = (
            [pinned.max_num_batched_tokens]
            if pinned.max_num_batched_tokens
            else sorted({max(budget, least_budget) for budget in BUDGETS})
        )
        for precision, budget in itertools.product(self._precisions(), budgets):
            for seats in (
                [pinned.max_num_seqs]
                if pinned.max_num_seqs
                else sorted({min(seats, budget) for seats in SEATS})
            ):
                candidate = base.with_flags(
                    tensor_parallel_size=tensor_parallel,
                    max_num_seqs=seats,
                    max_num_batched_tokens=budget,
                    max_model_len=length,
                    **precision,
                )
                tight = candidate.refusal() and length != pinned.max_model_len
                yield candidate.with_flags(max_model_len=longest_request) if tight else candidate

    def _precisions(self) -> list[dict[str, str]]:
        options: list[dict[str, str]] = [{}]
        if self.lower_precision and self.pinned.kv_cache_dtype is None:
            options.append({"kv_cache_dtype": "fp8"})
        if (
            self.lower_precision
            and self.pinned.quantization is None
            and self.model.checkpoint_format == SIXTEEN_BIT
        ):
            options += [option | {"quantization": "fp8"} for option in options]
        return options

    def lowers_precision(self, candidate: Deployment) -> bool:
        """Against today's fleet, or else the checkpoint as it is."""
        usual = self.current or Deployment(self.model, None, EngineFlags())
        return candidate.weights.bits < usual.weights.bits or candidate.kv_value_bytes < usual.kv_value_bytes


def space_of(question: Question, catalogue: Mapping[str, Gpu] | None = None) -> Space:
    """`catalogue` has the built-in GPUs that a provider prices."""
    known = known_gpus(question.gpu_file, catalogue)
    gpus = [*{gpu.name: gpu for gpu in (gpu_named(name, known) for name in question.gpu)}.values()]
    # An example price would compete with real ones, so it does so only where the user asks for that GPU.
    gpus = gpus or [gpu for gpu in known.values() if gpu.price_source != EXAMPLE_PRICE] or [*known.values()]
    pinned = EngineFlags.read(question.flags)
    calibrations = [*map(read_calibration, question.calibration)]
    space = Space(
        find_model(question.model, pinned.revision), gpus, pinned, calibrations, question.lower_precision
    )
    if question.current is not None:
        current = _current(question.current, space, known)
        inherited = {name: value for name, value in current.flags.given.items() if name not in _NOT_INHERITED}
        space = replace(space, current=current, pinned=EngineFlags.read(inherited | pinned.given))
    for gpu in (*gpus, space.current.gpu if space.current else None):
        if gpu and not gpu.price_per_hour:
            raise InputError(f"{gpu.name} has no price. Give it a price_per_hour in the GPU file.")
    space.deployment(gpus[0], space.pinned).check_complete()
    return space


def _current(text: str, space: Space, known: Mapping[str, Gpu]) -> Deployment:
    try:
        match = _FLEET.fullmatch(text)
        words = shlex.split(match[3] or "") if match else []
    except ValueError:
        match = None
    if not match or not int(match[1]):
        raise InputError(
            f'Write --current as REPLICASxGPU and its flags, such as "12xH100 -tp 4", not {text!r}.'
        )
    flags = EngineFlags.read(space.pinned.given | from_words(words) | {"replicas": int(match[1])})
    current = space.deployment(gpu_named(match[2].strip(), known), flags)
    current.check_complete()
    if not flags.max_model_len and current.refusal():  # it does run, so its limit is one that fits
        current = current.with_flags(max_model_len="auto")
    if refusal := current.refusal():
        raise InputError(f"Today's fleet, as --current describes it, would not start. {refusal}")
    return current


def vllm_flags(deployment: Deployment) -> dict[str, Any]:
    """The flags that a real server takes."""
    return {name: value for name, value in deployment.flags.given.items() if name not in _SIMULATOR_ONLY}


def serve_command(deployment: Deployment) -> str:
    return shlex.join(["vllm", "serve", deployment.model.serve_as, *to_words(vllm_flags(deployment))])
