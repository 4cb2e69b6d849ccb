# DAPO on Qwen2.5-32B: one A3 node.
megatron_training:
  stage: ray_dapo
  device: npu
  hardware: A3
  model: qwen25_32b
  load: Qwen/Qwen2.5-32B
  data_path: BytedTsinghua-SIA/DAPO-Math-17k
  prompt_type: qwen
  save: runs/dapo_qwen25_32b_A3
  global_batch_size: 32
  train_iters: 200
  lr_decay_style: constant
  tensor_model_parallel_size: 8
  sequence_parallel: true
  use_distributed_optimizer: true
  use_fused_rmsnorm: true
  use_fused_swiglu: true
  use_fused_rotary_pos_emb: true

rl_config:
  actor_resource:
    num_npus: 16
  max_packing_token_size: 8192
  n_samples_per_prompt: 8
  max_prompt_length: 2048
  verifier_function: [acc_for_dapo]
  clip_higher_enable: true
  clip_ratio_low: 0.2
  clip_ratio_high: 0.28
  overlong_buffer_enable: true
  overlong_buffer: 512
  filter_groups_enable: true
  filter_groups_max_batches: -1

generate_config:
  infer_tensor_parallel_size: 8
  gpu_memory_utilization: 0.8
  enforce_eager: false
  offload_train_param: true
  offload_train_grad: true
  offload_train_optimizer: true
  sampling_config:
    max_tokens: 2048
