"""The keys of config.json that decide size and work, under the names that publishers give them."""

from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, Field

_Size = Annotated[int, Field(gt=0, le=2**31)]
_Count = Annotated[int, Field(ge=0, le=2**31)]
MOST_LAYERS = 4096


def _named(*names: str, default: Any = 0) -> Any:
    return Field(default, validation_alias=AliasChoices(*names))


class Config(BaseModel):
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
