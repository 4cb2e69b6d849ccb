"""The sizes in a config.json, under one name each whatever the model family calls them."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Shape(NamedTuple):
    """The size of a part that the model lacks is 0."""

    layers: int
    dense_layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    dense_ffn: int
    experts: int
    expert_ffn: int
    shared_experts: int
    top_k: int
    router_groups: int
    top_groups: int
    latent_attention: bool
    is_dense: tuple[bool, ...]  # by layer
    vocabulary: int
    tied: bool
    qk_norm: bool
    query_rank: int
    kv_rank: int
    plain_dim: int  # the parts of a latent-attention head
    rotary_dim: int
    value_dim: int


def shape_of(hf_config: Mapping[str, Any]) -> Shape:
    def size(*names: str) -> int:
        return next((int(hf_config[name]) for name in names if hf_config.get(name)), 0)

    layers, heads = size("num_hidden_layers"), size("num_attention_heads")
    experts = size("num_experts", "num_local_experts", "n_routed_experts")
    first_sparse, step = size("first_k_dense_replace"), size("decoder_sparse_step") or 1
    dense_only = hf_config.get("mlp_only_layers") or ()
    is_dense = tuple(
        not experts or layer < first_sparse or layer in dense_only or (layer + 1) % step != 0
        for layer in range(layers)
    )
    dense_layers = sum(is_dense)
    latent = bool(size("kv_lora_rank"))
    return Shape(
        layers=layers,
        dense_layers=dense_layers,
        hidden=size("hidden_size"),
        heads=heads,
        kv_heads=heads if latent else size("num_key_value_heads") or heads,
        head_dim=0 if latent or not heads else size("head_dim") or size("hidden_size") // heads,
        dense_ffn=size("intermediate_size") if dense_layers else 0,
        experts=experts,
        expert_ffn=size("moe_intermediate_size") if experts else 0,
        shared_experts=size("n_shared_experts"),
        top_k=size("num_experts_per_tok") if experts else 0,
        router_groups=size("n_group"),
        top_groups=size("topk_group"),
        latent_attention=latent,
        is_dense=is_dense,
        vocabulary=size("vocab_size"),
        tied=bool(hf_config.get("tie_word_embeddings")),
        qk_norm=hf_config.get("model_type") in ("qwen3", "qwen3_moe"),
        query_rank=size("q_lora_rank"),
        kv_rank=size("kv_lora_rank"),
        plain_dim=size("qk_nope_head_dim"),
        rotary_dim=size("qk_rope_head_dim"),
        value_dim=size("v_head_dim"),
    )
