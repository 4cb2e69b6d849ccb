# Qwen/Qwen2.5-32B
qwen25_32b:
  num_layers: 64
  hidden_size: 5120
  ffn_hidden_size: 27648
  num_attention_heads: 40
  group_query_attention: true
  num_query_groups: 8
  kv_channels: 128
  padded_vocab_size: 152064
  untie_embeddings_and_output_weights: true
  norm_epsilon: 1.0e-5
  rotary_base: 1000000
  max_position_embeddings: 131072
  add_qkv_bias: true
