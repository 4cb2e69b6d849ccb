# Qwen/Qwen3.5-9B's text model. The sizes are the defaults of transformers' Qwen3_5TextConfig.
qwen35_9b:
  spec: qwen3_5_text
  num_layers: 32
  hidden_size: 4096
  ffn_hidden_size: 12288
  num_attention_heads: 16
  group_query_attention: true
  num_query_groups: 4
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
