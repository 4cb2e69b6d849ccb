# zai-org/GLM-4.5-Air, without the multi-token-prediction layer. Sizes are from a copy of its config.json.
glm45_air:
  spec: glm4_moe
  num_layers: 46
  hidden_size: 4096
  ffn_hidden_size: 10944
  num_attention_heads: 96
  num_query_groups: 8
  kv_channels: 128
  add_qkv_bias: true
  padded_vocab_size: 151552
  untie_embeddings_and_output_weights: true
  norm_epsilon: 1.0e-5
  rotary_base: 1000000
  max_position_embeddings: 131072
  num_experts: 128
  n_shared_experts: 1
  moe_ffn_hidden_size: 1408
  first_k_dense_replace: 1
  moe_router_topk: 8
  norm_topk_prob: true
  moe_router_score_function: sigmoid
  moe_router_enable_expert_bias: true
