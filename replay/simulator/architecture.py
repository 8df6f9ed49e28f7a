"""A model's architecture, read from its config.json, and the sizes that follow from it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import AliasChoices, BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError

from tracefit.replay.config.flags import flag
from tracefit.replay.errors import InputError
from tracefit.replay.workload.options import explain

# Decoders with softmax attention and gated MLPs, which is what the formulas below describe.
_FAMILIES = (
    "DeepseekV2", "DeepseekV3", "Gemma", "Gemma2", "Gemma3", "GptOss", "Granite", "Llama", "Mistral",
    "Mixtral", "Olmo2", "Phi3", "Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe",
)  # fmt: skip
_FULL_ATTENTION_EVERY = {"Gemma2": 2, "GptOss": 2, "Gemma3": 6}


@dataclass(frozen=True)
class WeightFormat:
    """How the layers' matrices are stored. Embeddings and the output head stay at 16 bits."""

    name: str | None
    bits: float  # with the scales
    fast_arithmetic: bool = False  # activations are 8-bit too
    experts_only: bool = False


SIXTEEN_BIT = WeightFormat(None, 16)
_FORMATS = {
    **{name: WeightFormat(name, 8, True) for name in ("fp8", "fbgemm_fp8", "modelopt", "int8", "w8a8")},
    **{
        name: WeightFormat(name, 4.25)
        for name in ("awq", "awq_marlin", "auto_awq", "gptq", "gptq_marlin", "auto_gptq")
    },
    **{name: WeightFormat(name, 4.25) for name in ("bitsandbytes", "int4", "w4a16")},
    **{name: WeightFormat(name, 4.25, experts_only=True) for name in ("mxfp4", "gpt_oss_mxfp4")},
    "none": SIXTEEN_BIT,
}


class _Config(BaseModel):
    """The keys of config.json that decide size and work."""

    num_hidden_layers: PositiveInt
    hidden_size: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    intermediate_size: PositiveInt
    vocab_size: PositiveInt
    max_position_embeddings: PositiveInt
    tie_word_embeddings: bool | None = None
    num_experts: NonNegativeInt | None = Field(
        None, validation_alias=AliasChoices("num_experts", "num_local_experts", "n_routed_experts")
    )
    num_experts_per_tok: NonNegativeInt | None = None
    moe_intermediate_size: PositiveInt | None = None
    n_shared_experts: NonNegativeInt | None = None
    shared_expert_intermediate_size: NonNegativeInt = 0
    first_k_dense_replace: NonNegativeInt = 0
    mlp_only_layers: list[int] = []
    decoder_sparse_step: PositiveInt = 1
    kv_lora_rank: PositiveInt | None = None
    q_lora_rank: PositiveInt | None = None
    qk_rope_head_dim: PositiveInt = 64
    qk_nope_head_dim: PositiveInt = 128
    v_head_dim: PositiveInt = 128
    sliding_window: NonNegativeInt | None = None
    use_sliding_window: bool = True
    sliding_window_pattern: PositiveInt | None = None
    max_window_layers: NonNegativeInt = 0
    layer_types: list[str] | None = None
    quantization_config: dict[str, Any] | None = None


@dataclass(frozen=True)
class Model:
    """The figures that memory and step time depend on."""

    name: str
    serve_as: str  # what follows `vllm serve`
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    latent_dim: int  # what multi-head latent attention caches for a token and layer; 0 without it
    intermediate: int
    vocab: int
    max_len: int
    tied_embeddings: bool
    dense_params: int  # in the layers, and used by every token
    expert_params: int
    experts: int
    experts_per_token: int
    expert_intermediate: int
    window: int
    window_layers: int
    checkpoint_format: WeightFormat
    kv_cache_dtype: str = "auto"  # what the checkpoint makes of auto

    @property
    def head_params(self) -> int:
        """In the output head; the embedding table is as large."""
        return self.vocab * self.hidden

    @property
    def params(self) -> int:
        """In the whole model."""
        return self.dense_params + self.expert_params + self.head_params * (1 if self.tied_embeddings else 2)

    def layer_bytes(self, weights: WeightFormat) -> tuple[float, float]:
        """The size of the dense matrices, and of the routed experts."""
        dense_bits = 16 if weights.experts_only and self.experts else weights.bits
        return self.dense_params * dense_bits / 8, self.expert_params * weights.bits / 8

    def weight_bytes(self, weights: WeightFormat) -> float:
        """The size of the whole model."""
        return sum(self.layer_bytes(weights)) + 2 * (self.params - self.dense_params - self.expert_params)

    def kv_values_per_gpu(self, tensor_parallel: int) -> int:
        """Numbers cached for one token and layer. A latent, or a lone KV head, is copied to every GPU."""
        return self.latent_dim or 2 * max(1, self.kv_heads // tensor_parallel) * self.head_dim

    def splits_over(self, tensor_parallel: int) -> bool:
        """Whether vLLM can share the heads among this many GPUs."""
        few, many = sorted((self.kv_heads, tensor_parallel))
        return self.heads % tensor_parallel == 0 and many % few == 0

    def weight_format(self, quantization: str | None) -> WeightFormat:
        """The format under vLLM's --quantization flag."""
        stored = self.checkpoint_format
        same = flag("quantization").canonical
        if quantization is None or (stored.name and same(quantization) == same(stored.name)):
            return stored
        quantization = quantization.lower().replace("-", "_")
        if quantization not in _FORMATS:
            raise InputError(
                f"The size of {quantization} weights is not known for {self.name}. Name the quantized "
                f"checkpoint or its config.json as the model, or choose one of {', '.join(_FORMATS)}."
            )
        if stored != SIXTEEN_BIT and stored.bits != _FORMATS[quantization].bits:
            raise InputError(
                f"{self.name} is already quantized as {stored.name}, so vLLM refuses {quantization}. "
                "Drop --quantization."
            )
        return _FORMATS[quantization]


def read_config(name: str, serve_as: str, raw: Mapping[str, Any]) -> Model:
    """The model that a config.json describes."""
    named = raw.get("architectures")
    architecture = str(named[0]) if isinstance(named, list) and named else "(none given)"
    family = architecture.removesuffix("ForCausalLM")
    if family not in _FAMILIES or family == architecture:
        raise InputError(
            f"{name} has the architecture {architecture}, which is not modelled. These are, as "
            f"...ForCausalLM: {', '.join(_FAMILIES)}. Measure this model on a real server with `tracefit "
            "replay`."
        )
    try:
        c = _Config.model_validate(raw)
    except ValidationError as error:
        raise InputError(f"The config.json of {name} cannot be used. {explain(error)}.") from None
    experts, chosen = c.num_experts or 0, c.num_experts_per_tok or 0
    if experts and not 0 < chosen <= experts:
        raise InputError(f"The config.json of {name} needs a num_experts_per_tok from 1 to {experts}.")
    head_dim = c.head_dim or c.hidden_size // c.num_attention_heads
    expert_intermediate = c.moe_intermediate_size or c.intermediate_size
    sparse = c.num_hidden_layers // c.decoder_sparse_step - c.first_k_dense_replace - len(c.mlp_only_layers)
    sparse = max(0, sparse) if experts else 0
    shared = (c.n_shared_experts or 0) * expert_intermediate + c.shared_expert_intermediate_size
    dense_width = (c.num_hidden_layers - sparse) * 3 * c.intermediate_size + sparse * (3 * shared + experts)
    window_layers = _window_layers(name, family, c)
    return Model(
        name=name,
        serve_as=serve_as,
        layers=c.num_hidden_layers,
        hidden=c.hidden_size,
        heads=c.num_attention_heads,
        kv_heads=c.num_key_value_heads or c.num_attention_heads,
        head_dim=c.qk_nope_head_dim + c.qk_rope_head_dim if c.kv_lora_rank else head_dim,
        latent_dim=c.kv_lora_rank + c.qk_rope_head_dim if c.kv_lora_rank else 0,
        intermediate=c.intermediate_size,
        vocab=c.vocab_size,
        max_len=c.max_position_embeddings,
        tied_embeddings=family.startswith("Gemma")
        if c.tie_word_embeddings is None
        else c.tie_word_embeddings,
        dense_params=c.num_hidden_layers * _attention_params(c, head_dim) + dense_width * c.hidden_size,
        expert_params=sparse * experts * 3 * expert_intermediate * c.hidden_size,
        experts=experts,
        experts_per_token=chosen if experts else 0,
        expert_intermediate=expert_intermediate,
        window=(c.sliding_window or 0) if window_layers else 0,
        window_layers=window_layers,
        checkpoint_format=_checkpoint_format(name, c.quantization_config),
        kv_cache_dtype=_kv_cache_dtype(name, c.quantization_config or {}),
    )


def _attention_params(c: _Config, head_dim: int) -> int:
    heads, hidden = c.num_attention_heads, c.hidden_size
    if not c.kv_lora_rank:
        return 2 * hidden * head_dim * (heads + (c.num_key_value_heads or heads))
    query_width = heads * (c.qk_nope_head_dim + c.qk_rope_head_dim)
    query = c.q_lora_rank * (hidden + query_width) if c.q_lora_rank else hidden * query_width
    down = hidden * (c.kv_lora_rank + c.qk_rope_head_dim)
    up = c.kv_lora_rank * heads * (c.qk_nope_head_dim + c.v_head_dim)
    return query + down + up + heads * c.v_head_dim * hidden


def _window_layers(name: str, family: str, c: _Config) -> int:
    if other := set(c.layer_types or ()) - {"full_attention", "sliding_attention"}:
        raise InputError(
            f"{name} has {min(other)} layers, which are not modelled. Measure it on a real server."
        )
    if not c.sliding_window or not c.use_sliding_window or c.sliding_window >= c.max_position_embeddings:
        return 0
    if c.layer_types:
        return min(c.layer_types.count("sliding_attention"), c.num_hidden_layers)
    if every := c.sliding_window_pattern or _FULL_ATTENTION_EVERY.get(family):
        return c.num_hidden_layers - c.num_hidden_layers // every
    return max(0, c.num_hidden_layers - c.max_window_layers)


def _checkpoint_format(name: str, config: dict[str, Any] | None) -> WeightFormat:
    if not config:
        return SIXTEEN_BIT
    method = str(config.get("quant_method", "an unnamed method"))
    bits, fast = config.get("bits") or (8 if config.get("load_in_8bit") else None), False
    try:
        if groups := list((config.get("config_groups") or {}).values()):
            (bits,) = {group["weights"]["num_bits"] for group in groups}
            fast = bits == 8 and bool(groups[0].get("input_activations"))
    except (AttributeError, KeyError, TypeError, ValueError):
        bits = "mixed"
    if bits in (4, 8):
        return WeightFormat(method, 4.25 if bits == 4 else 8, fast)
    if bits is None and method in _FORMATS and "FP4" not in str(config.get("quant_algo")):
        return _FORMATS[method]
    raise InputError(
        f"{name} is quantized with {method} in a way that is not modelled. Name the 16-bit model, "
        "with --quantization fp8 or awq for a format of the same size."
    )


def _kv_cache_dtype(name: str, config: dict[str, Any]) -> str:
    scheme = config.get("kv_cache_scheme") or config.get("kv_cache_quant_algo")
    if not scheme:
        return "auto"
    if str(scheme).upper() == "FP8" or (isinstance(scheme, dict) and scheme.get("num_bits") == 8):
        return "fp8"
    raise InputError(f"{name} has a KV cache format that is not modelled. Measure it on a real server.")
