# Qwen/Qwen2.5-0.5B
qwen25_05b:
  num_layers: 24
  hidden_size: 896
  ffn_hidden_size: 4864
  num_attention_heads: 14
  group_query_attention: true
  num_query_groups: 2
  kv_channels: 64
  padded_vocab_size: 151936
  untie_embeddings_and_output_weights: false
  norm_epsilon: 1.0e-6
  rotary_base: 1000000
  max_position_embeddings: 32768
  add_qkv_bias: true
