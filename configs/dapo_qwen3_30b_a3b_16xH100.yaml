# DAPO on Qwen3-30B-A3B: two nodes of 8 H100s.
megatron_training:
  stage: ray_dapo
  device: cuda
  hardware: H100
  model: qwen3_30b_a3b
  load: Qwen/Qwen3-30B-A3B
  data_path: BytedTsinghua-SIA/DAPO-Math-17k
  prompt_type: qwen3
  save: runs/dapo_qwen3_30b_a3b_16xH100
  global_batch_size: 32
  train_iters: 200
  lr_decay_style: constant
  tensor_model_parallel_size: 4
  pipeline_model_parallel_size: 2
  expert_model_parallel_size: 2
  sequence_parallel: true
  moe_tp_extend_ep: true
  use_distributed_optimizer: true
  moe_grouped_gemm: true

rl_config:
  actor_resource:
    num_gpus: 16
  max_packing_token_size: 16384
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
  overlong_buffer_penalty_factor: 0.1

generate_config:
  infer_tensor_parallel_size: 2
  gpu_memory_utilization: 0.8
  enforce_eager: false
  offload_train_param: true
  offload_train_grad: true
  offload_train_optimizer: true
  sampling_config:
    max_tokens: 2048
