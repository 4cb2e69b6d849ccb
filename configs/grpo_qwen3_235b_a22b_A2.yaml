# GRPO on Qwen3-235B-A22B: 16 A2 nodes. Two no-op layers even out the 16 stages.
megatron_training:
  stage: ray_grpo
  device: npu
  hardware: A2
  model: qwen3_235b_a22b
  load: Qwen/Qwen3-235B-A22B
  data_path: BytedTsinghua-SIA/DAPO-Math-17k
  save: runs/grpo_qwen3_235b_a22b_A2
  hang_timeout_minutes: 720  # one rollout of long answers can take hours
  global_batch_size: 256
  train_iters: 200
  lr_decay_style: constant
  tensor_model_parallel_size: 2
  pipeline_model_parallel_size: 16
  expert_model_parallel_size: 4
  sequence_parallel: true
  moe_tp_extend_ep: true
  num_layers: 96
  noop_layers: 5,95
  swap_optimizer: true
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
    num_npus: 128
  max_packing_token_size: 24576
  n_samples_per_prompt: 8
  max_prompt_length: 8192
  verifier_function: [acc_for_dapo]
  # To train without waiting for the longest answers, remove the # below. See docs/staleness.md.
  # max_staleness: 2

generate_config:
  infer_tensor_parallel_size: 4
  infer_expert_parallel_size: 8
  gpu_memory_utilization: 0.8
  enforce_eager: false
  offload_train_param: true
  offload_train_grad: true
  offload_train_optimizer: true
  sampling_config:
    max_tokens: 8192
    temperature: 0.9
    top_p: 0.9
    top_k: 50
