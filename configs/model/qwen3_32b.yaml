# Qwen/Qwen3-32B
qwen3_32b:
  num_layers: 64
  hidden_size: 5120
  ffn_hidden_size: 25600
  num_attention_heads: 64
  group_query_attention: true
  num_query_groups: 8
  kv_channels: 128
  padded_vocab_size: 151936
  untie_embeddings_and_output_weights: true
  norm_epsilon: 1.0e-6
  rotary_base: 1000000
  max_position_embeddings: 40960
  qk_layernorm: true
