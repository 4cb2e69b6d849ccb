# openai/gpt-oss-20b. These are the defaults of transformers' GptOssConfig, but for the layers and the experts.
gpt_oss_20b:
  spec: gpt_oss
  num_layers: 24
  hidden_size: 2880
  ffn_hidden_size: 2880
  num_attention_heads: 64
  group_query_attention: true
  num_query_groups: 8
  kv_channels: 64
  padded_vocab_size: 201088
  untie_embeddings_and_output_weights: true
  norm_epsilon: 1.0e-5
  max_position_embeddings: 131072
  num_experts: 32
  moe_router_topk: 4
