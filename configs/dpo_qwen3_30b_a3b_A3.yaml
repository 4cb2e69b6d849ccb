# DPO on Qwen3-30B-A3B: two A3 nodes.
megatron_training:
  stage: dpo
  device: npu
  hardware: A3
  model: qwen3_30b_a3b
  load: Qwen/Qwen3-30B-A3B
  data_path: Intel/orca_dpo_pairs
  prompt_type: qwen3
  save: runs/dpo_qwen3_30b_a3b_A3
  global_batch_size: 64
  train_iters: 200
  lr_decay_style: constant
  lr: 5e-8
  seq_length: 4096
  tensor_model_parallel_size: 2
  pipeline_model_parallel_size: 8
  sequence_parallel: true
  recompute_granularity: full
  recompute_method: uniform
  recompute_num_layers: 1
  use_distributed_optimizer: true
  use_fused_rmsnorm: true
  use_fused_swiglu: true
  use_fused_rotary_pos_emb: true
  moe_grouped_gemm: true

rl_config:
  actor_resource:
    num_npus: 32
  max_packing_token_size: 8192
