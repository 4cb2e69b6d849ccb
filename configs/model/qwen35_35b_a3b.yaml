# Qwen/Qwen3.5-35B-A3B's text model. The sizes are the defaults of transformers' Qwen3_5MoeTextConfig.
qwen35_35b_a3b:
  spec: qwen3_5_moe_text
  num_layers: 40
  hidden_size: 2048
  ffn_hidden_size: 512  # no layer is dense
  num_attention_heads: 16
  group_query_attention: true
  num_query_groups: 2
  kv_channels: 256
  padded_vocab_size: 248320
  untie_embeddings_and_output_weights: true
  norm_epsilon: 1.0e-6
  rotary_base: 10000000
  max_position_embeddings: 262144
  qk_layernorm: true
  full_attention_interval: 4
  linear_num_key_heads: 16
  linear_num_value_heads: 32
  linear_key_head_dim: 128
  linear_value_head_dim: 128
  linear_conv_kernel_dim: 4
  num_experts: 256
  moe_ffn_hidden_size: 512
  moe_router_topk: 8
  n_shared_experts: 1
