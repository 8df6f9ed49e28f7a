"""Model families. Each says, from the config, what the layer with a given index is made of."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, Field

from tracefit.replay.deployment.models.attention import (
    Attention,
    CompressedAttention,
    Indexer,
    LatentAttention,
    Recurrent,
    SparseAttention,
)
from tracefit.replay.deployment.models.layer import Dense, Experts, Layer

_Size = Annotated[int, Field(gt=0, le=2**31)]
_Count = Annotated[int, Field(ge=0, le=2**31)]
MOST_LAYERS = 4096


def _named(*names: str, default: Any = 0) -> Any:
    return Field(default, validation_alias=AliasChoices(*names))


class ModelConfig(BaseModel):
    """The text model's config.json. A key that is null counts as missing; 0 stands for "has none"."""

    num_hidden_layers: int = Field(gt=0, le=MOST_LAYERS)
    hidden_size: _Size
    vocab_size: _Size
    max_position_embeddings: _Size
    tie_word_embeddings: bool = False
    rope: dict[str, Any] = _named("rope_scaling", "rope_parameters", default={})
    draft_layers: _Count = _named(
        "num_nextn_predict_layers", "mtp_num_hidden_layers", "mtp_transformer_layers"
    )

    num_attention_heads: _Size
    num_key_value_heads: _Count = 0
    head_dim: _Count = _named("head_dim", "attention_head_dim")
    use_qk_norm: bool = False
    qk_norm_type: str = "per_head"
    v_head_dim: _Count = 0
    layer_types: list[str] = _named("layer_types", "layers_block_type", default=[])
    sliding_window: _Count = 0
    use_sliding_window: bool = True
    sliding_window_pattern: _Count = 0
    max_window_layers: _Count = 0

    kv_lora_rank: _Count = 0
    q_lora_rank: _Count = 0
    qk_rope_head_dim: _Count = 64
    qk_nope_head_dim: _Size = 128
    index_topk: _Count = 0
    index_n_heads: _Size = 64
    index_head_dim: _Size = 128
    indexer_types: list[str] = []

    intermediate_size: _Count = 0
    dense_intermediate_size: _Count = _named("dense_intermediate_size", "intermediate_size_mlp")
    num_experts: _Count = _named("num_experts", "num_local_experts", "n_routed_experts")
    num_experts_per_tok: _Count = _named("num_experts_per_tok", "num_experts_per_token", "top_k_experts")
    moe_intermediate_size: _Count = 0
    moe_latent_size: _Count = _named("moe_latent_size", "routed_expert_hidden_size")
    n_shared_experts: _Count = _named("n_shared_experts", "num_shared_experts")
    shared_size: _Count = _named(
        "shared_expert_intermediate_size",
        "moe_shared_expert_intermediate_size",
        "shared_intermediate_size",
        "share_expert_dim",
    )
    first_k_dense_replace: _Count = 0
    mlp_only_layers: list[int] = []
    moe_layer_freq: _Size | list[int] = 1
    sparse_step: _Size = _named("decoder_sparse_step", "interleave_moe_layer_step", default=1)

    model_config = {"extra": "allow"}

    def size(self, key: str) -> int:
        """A key that only one family has."""
        return positive((self.model_extra or {})[key], key)

    def get(self, key: str, default: Any = None) -> Any:
        return (self.model_extra or {}).get(key, default)


def positive(value: Any, key: str) -> int:
    if not isinstance(value, int) or not 0 < value <= 2**31:
        raise ValueError(f"{key} must be a positive whole number")
    return value


class NotModelled(Exception):
    """Names a part of a known family that has no model here."""


def _attention(c: ModelConfig, sliding: bool = False) -> Attention:
    heads = c.num_attention_heads
    full = Attention(
        heads, c.num_key_value_heads or heads, c.head_dim or c.hidden_size // heads, value_dim=c.v_head_dim
    )
    if c.use_qk_norm:
        full = replace(full, norms="layer" if c.qk_norm_type == "per_layer" else "head")
    if sliding and c.use_sliding_window and 0 < c.sliding_window < c.max_position_embeddings:
        return replace(full, span="sliding", window=c.sliding_window)
    return full


def _slides(c: ModelConfig, i: int) -> bool:
    if c.layer_types:
        if c.layer_types[i] not in ("full_attention", "sliding_attention"):
            raise NotModelled(f"{c.layer_types[i]} layers")
        return c.layer_types[i] == "sliding_attention"
    return bool((i + 1) % c.sliding_window_pattern) if c.sliding_window_pattern else i >= c.max_window_layers


def _latent(c: ModelConfig) -> LatentAttention:
    rank = positive(c.kv_lora_rank, "kv_lora_rank")
    return LatentAttention(
        c.num_attention_heads,
        c.q_lora_rank,
        rank,
        c.qk_rope_head_dim,
        c.qk_nope_head_dim,
        c.v_head_dim or 128,
    )


def _experts(
    c: ModelConfig, module: str = "mlp", shared: str = "shared_experts", gated: bool = True
) -> Experts:
    if not 0 < c.num_experts_per_tok <= c.num_experts:
        raise ValueError(f"num_experts_per_tok must be from 1 to {c.num_experts}")
    width = positive(c.moe_intermediate_size or c.intermediate_size, "moe_intermediate_size")
    common = c.shared_size or c.n_shared_experts * width
    always = Dense(common, gated, f"{module}.{shared}") if common else None
    return Experts(c.num_experts, c.num_experts_per_tok, width, always, gated, c.moe_latent_size, module)


def _dense(c: ModelConfig, module: str = "mlp") -> Dense:
    return Dense(
        positive(c.dense_intermediate_size or c.intermediate_size, "intermediate_size"), module=module
    )


def _feed_forward(c: ModelConfig, i: int, module: str = "mlp", shared: str = "shared_experts") -> Layer:
    due = c.moe_layer_freq[i] if isinstance(c.moe_layer_freq, list) else i % c.moe_layer_freq == 0
    skipped = i < c.first_k_dense_replace or i in c.mlp_only_layers or (i + 1) % c.sparse_step
    return _experts(c, module, shared) if c.num_experts and due and not skipped else _dense(c, module)


def _plain(c: ModelConfig, i: int) -> list[Layer]:
    return [_attention(c, _slides(c, i)), _feed_forward(c, i)]


def _mixtral(c: ModelConfig, i: int) -> list[Layer]:
    return [_attention(c, _slides(c, i)), _feed_forward(c, i, "block_sparse_moe")]


def _deepseek(c: ModelConfig, i: int) -> list[Layer]:
    if not c.index_topk:
        return [_latent(c), _feed_forward(c, i)]
    shares = c.indexer_types and c.indexer_types[i] == "shared"
    indexer = None if shares else Indexer(c.index_n_heads, c.index_head_dim)
    return [SparseAttention(_latent(c), c.index_topk, indexer), _feed_forward(c, i)]


def _deepseek_v4(c: ModelConfig, i: int) -> list[Layer]:
    ratio = int(c.get("compress_ratios")[i])
    attention = CompressedAttention(
        *(c.num_attention_heads, c.head_dim, c.qk_rope_head_dim, c.q_lora_rank),
        *(c.size("o_groups"), c.size("o_lora_rank"), positive(c.sliding_window, "sliding_window")),
        *(ratio, c.index_topk, Indexer(c.index_n_heads, c.index_head_dim) if ratio == 4 else None),
    )
    return [attention, _experts(c, "ffn")]


def _kimi_linear(c: ModelConfig, i: int) -> list[Layer]:
    linear = c.get("linear_attn_config")
    heads, dim, kernel = (positive(linear[k], k) for k in ("num_heads", "head_dim", "short_conv_kernel_size"))
    delta = Recurrent(heads, dim, heads, dim, kernel, 4, "self_attn", "q_proj")
    mixed = _feed_forward(c, i, "block_sparse_moe") if i >= c.first_k_dense_replace else _dense(c)
    return [delta if i + 1 in linear["kda_layers"] else _latent(c), mixed]


def _minimax_m3(c: ModelConfig, i: int) -> list[Layer]:
    sparse = c.get("sparse_attention_config")
    attention = _attention(c)
    if not sparse["sparse_attention_freq"][i]:
        return [attention, _feed_forward(c, i, "block_sparse_moe")]
    chosen = positive(sparse["sparse_topk_blocks"] * sparse["sparse_block_size"], "sparse_topk_blocks")
    indexer = Indexer(*(positive(sparse[key], key) for key in ("sparse_num_index_heads", "sparse_index_dim")))
    return [SparseAttention(attention, chosen, indexer), _feed_forward(c, i, "block_sparse_moe")]


def _qwen_next(c: ModelConfig, i: int) -> list[Layer]:
    full = (
        c.layer_types[i] == "full_attention"
        if c.layer_types
        else (i + 1) % c.size("full_attention_interval") == 0
    )
    keys = ("num_value_heads", "value_head_dim", "num_key_heads", "key_head_dim", "conv_kernel_dim")
    heads, dim, key_heads, key_dim, kernel = (c.size(f"linear_{key}") for key in keys)
    delta = Recurrent(
        heads, dim, key_heads, key_dim, kernel, 4 if c.get("mamba_ssm_dtype") == "float32" else 2
    )
    return [
        replace(_attention(c), gated=True) if full else delta,
        _feed_forward(c, i, shared="shared_expert"),
    ]


def _llama4(c: ModelConfig, i: int) -> list[Layer]:
    local = c.get("no_rope_layers")[i] if c.get("no_rope_layers") else (i + 1) % 4
    attention = _attention(c)
    if local and c.get("attention_chunk_size"):
        attention = replace(attention, span="chunked", window=c.size("attention_chunk_size"))
    return [attention, _feed_forward(c, i, "feed_forward", "shared_expert")]


def _gemma4(c: ModelConfig, i: int) -> list[Layer]:
    for key in ("hidden_size_per_layer_input", "num_kv_shared_layers"):
        if c.get(key):
            raise NotModelled(key)
    attention = _attention(c, _slides(c, i))
    if not _slides(c, i):
        shared = bool(c.get("attention_k_eq_v"))
        kv_heads = c.size("num_global_key_value_heads") if shared else attention.kv_heads
        attention = Attention(attention.heads, kv_heads, c.size("global_head_dim"), values_are_keys=shared)
    mixed = c.get("enable_moe_block")
    return [attention, replace(_experts(c, "moe"), shared=_dense(c)) if mixed else _dense(c)]


def _mimo_v2(c: ModelConfig, i: int) -> list[Layer]:
    attention = _attention(c, bool(c.get("hybrid_layer_pattern")[i]))
    if attention.window:
        attention = replace(attention, kv_heads=c.size("swa_num_key_value_heads"))
    return [attention, _feed_forward(c, i)]


def _nemotron_h(c: ModelConfig, i: int) -> list[Layer]:
    kind = (c.get("hybrid_override_pattern") or c.layer_types)[i]
    if kind in ("M", "mamba"):
        keys = ("mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size", "conv_kernel")
        heads, dim, groups, state, kernel = map(c.size, keys)
        width = 4 if c.get("mamba_ssm_cache_dtype", "float32") == "float32" else 2
        return [Recurrent(heads, dim, groups, state, kernel, width, "mixer", "in_proj")]
    if kind in ("*", "attention"):
        return [replace(_attention(c), module="mixer")]
    if kind in ("E", "moe"):
        return [_experts(c, "mixer", gated=False)]
    if kind in ("-", "mlp"):
        return [replace(_dense(c, "mixer"), gated=False)]
    raise NotModelled(f"{kind} layers")


def _nemotron_nas(c: ModelConfig, i: int) -> list[Layer]:
    attention, ffn = (c.get("block_configs")[i][part] for part in ("attention", "ffn"))
    if (
        attention.get("replace_with_linear")
        or attention.get("window_length")
        or ffn.get("replace_with_linear")
    ):
        raise NotModelled("blocks with replace_with_linear or window_length")
    layers: list[Layer] = []
    if not attention["no_op"]:
        group = positive(attention["n_heads_in_group"], "n_heads_in_group")
        layers.append(replace(_attention(c), kv_heads=max(1, c.num_attention_heads // group)))
    if not ffn["no_op"]:
        layers.append(Dense(256 * math.ceil(int(2 * ffn["ffn_mult"] * c.hidden_size / 3) / 256)))
    return layers


@dataclass(frozen=True)
class Family:
    layers: Callable[[ModelConfig, int], list[Layer]] = _plain
    defaults: dict[str, Any] = field(default_factory=dict)  # those of its class in `transformers`


_TIED = {"tie_word_embeddings": True}
_NORMED = {"use_qk_norm": True}
_GEMMA_3 = {
    **_NORMED,
    **_TIED,
    "sliding_window_pattern": 6,
    "vocab_size": 262_208,
    "max_position_embeddings": 131_072,
    "head_dim": 256,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
}
_PLAIN = "Glm4Moe Granite Llama MiMo Mistral Mistral3 Phi3 Qwen2 Qwen2Moe"
# By the name of the architecture, without ForCausalLM or ForConditionalGeneration.
FAMILIES: dict[str, Family] = {
    **dict.fromkeys(_PLAIN.split(), Family()),
    **dict.fromkeys(("Qwen3", "Qwen3Moe", "Qwen3VL", "Qwen3VLMoe", "Step3p7Flash"), Family(defaults=_NORMED)),
    **dict.fromkeys(("Mixtral", "MiniMaxM2"), Family(_mixtral)),
    **dict.fromkeys(("MiniMaxM3", "MiniMaxM3Sparse"), Family(_minimax_m3)),
    **dict.fromkeys(("DeepseekV2", "DeepseekV3", "DeepseekV32"), Family(_deepseek)),
    **dict.fromkeys(("GlmMoeDsa", "KimiK25", "KimiVL"), Family(_deepseek)),
    **dict.fromkeys(("Qwen3_5", "Qwen3_5Moe"), Family(_qwen_next, _NORMED)),
    "Qwen3Next": Family(_qwen_next, _NORMED | {"num_nextn_predict_layers": 1}),
    "DeciLM": Family(_nemotron_nas),
    "DeepseekV4": Family(_deepseek_v4),
    "Gemma": Family(defaults=_TIED),
    "Gemma2": Family(defaults=_TIED | {"sliding_window_pattern": 2}),
    "Gemma3": Family(defaults=_GEMMA_3),
    "Gemma4": Family(_gemma4, _TIED | _NORMED),
    "GptOss": Family(defaults={"sliding_window_pattern": 2}),
    "KimiK3": Family(_kimi_linear),
    "Llama4": Family(_llama4, {"n_shared_experts": 1}),
    "MiMoV2Flash": Family(_mimo_v2),
    "NemotronH": Family(_nemotron_h, {"n_groups": 8}),
    "Olmo2": Family(defaults=_NORMED | {"qk_norm_type": "per_layer"}),
}  # fmt: skip
