"""The architecture keys of a `model/` block."""

from typing import Literal

from mindspeed_rl_port.config.schema.section import Section
from mindspeed_rl_port.config.schema.values import Count, Int, Names, NonNegative, Positive, Size


class ModelBlock(Section):
    """None means not stated: the model's config.json is compared only with what a user wrote."""

    spec: Names | None = None
    num_layers: Size | None = None  # no-op layers included
    hidden_size: Size | None = None
    ffn_hidden_size: Size | None = None
    num_attention_heads: Size | None = None
    group_query_attention: bool | None = None
    num_query_groups: Size | None = None
    kv_channels: Size | None = None
    padded_vocab_size: Size | None = None
    untie_embeddings_and_output_weights: bool | None = None
    disable_bias_linear: bool | None = None
    add_qkv_bias: bool | None = None
    attention_bias: bool | None = None
    normalization: str | None = None
    norm_epsilon: Positive | None = None
    swiglu: bool | None = None
    qk_layernorm: bool | None = None

    position_embedding_type: str | None = None
    use_rotary_position_embeddings: bool | None = None
    rotary_base: Positive | None = None
    max_position_embeddings: Size | None = None
    rope_scaling_type: str | None = None
    rope_scaling_factor: Positive | None = None
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    rope_scaling_mscale: NonNegative | None = None
    rope_scaling_mscale_all_dim: NonNegative | None = None
    rope_scaling_original_max_position_embeddings: Size | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    original_max_position_embeddings: Size | None = None

    multi_latent_attention: bool | None = None
    q_lora_rank: Size | None = None
    kv_lora_rank: Size | None = None
    qk_head_dim: Size | None = None
    qk_pos_emb_head_dim: Size | None = None
    v_head_dim: Size | None = None

    full_attention_interval: Size | None = None  # the other layers are delta nets
    linear_num_key_heads: Size | None = None
    linear_num_value_heads: Size | None = None
    linear_key_head_dim: Size | None = None
    linear_value_head_dim: Size | None = None
    linear_conv_kernel_dim: Size | None = None

    num_experts: Size | None = None
    moe_router_topk: Size | None = None
    moe_ffn_hidden_size: Size | None = None
    n_shared_experts: Count | None = None
    first_k_dense_replace: Int | None = None  # -1: none
    moe_layer_freq: Int | None = None  # 1 or -1: every layer
    norm_topk_prob: bool | None = None
    moe_router_score_function: Literal["softmax", "sigmoid"] | None = None
    moe_router_num_groups: Size | None = None
    moe_router_group_topk: Size | None = None
    moe_router_topk_scaling_factor: Positive | None = None
    moe_router_enable_expert_bias: bool | None = None
