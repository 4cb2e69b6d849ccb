# zai-org/GLM-4.7-Flash, without the multi-token-prediction layer. Sizes are from a copy of its config.json.
glm47_flash:
  spec: glm4_moe_lite
  num_layers: 47
  hidden_size: 2048
  ffn_hidden_size: 10240
  num_attention_heads: 20
  padded_vocab_size: 154880
  untie_embeddings_and_output_weights: true
  norm_epsilon: 1.0e-5
  multi_latent_attention: true
  qk_layernorm: true
  q_lora_rank: 768
  kv_lora_rank: 512
  qk_head_dim: 192
  qk_pos_emb_head_dim: 64
  v_head_dim: 256
  rotary_base: 1000000
  max_position_embeddings: 202752
  num_experts: 64
  n_shared_experts: 1
  moe_ffn_hidden_size: 1536
  first_k_dense_replace: 1
  moe_router_topk: 4
  norm_topk_prob: true
  moe_router_score_function: sigmoid
  moe_router_enable_expert_bias: true
  moe_router_topk_scaling_factor: 1.8
