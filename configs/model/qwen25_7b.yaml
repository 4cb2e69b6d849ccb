# Qwen/Qwen2.5-7B
qwen25_7b:
  num_layers: 28
  hidden_size: 3584
  ffn_hidden_size: 18944
  num_attention_heads: 28
  group_query_attention: true
  num_query_groups: 4
  kv_channels: 128
  padded_vocab_size: 152064
  untie_embeddings_and_output_weights: true
  norm_epsilon: 1.0e-6
  rotary_base: 1000000
  max_position_embeddings: 131072
  add_qkv_bias: true
