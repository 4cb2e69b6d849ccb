# DAPO on Qwen2.5-32B, with answers of up to 20k tokens: eight A2 nodes.
megatron_training:
  stage: ray_dapo
  device: npu
  hardware: A2
  model: qwen25_32b
  load: Qwen/Qwen2.5-32B
  data_path: BytedTsinghua-SIA/DAPO-Math-17k
  prompt_type: qwen
  save: runs/dapo_qwen25_32b_A2_20k
  hang_timeout_minutes: 720  # one rollout of long answers can take hours
  global_batch_size: 256
  train_iters: 200
  lr_decay_style: constant
  tensor_model_parallel_size: 8
  pipeline_model_parallel_size: 2
  context_parallel_size: 2
  sequence_parallel: true
  context_parallel_algo: megatron_cp_algo
  use_distributed_optimizer: true
  use_fused_rmsnorm: true
  use_fused_swiglu: true
  use_fused_rotary_pos_emb: true

rl_config:
  actor_resource:
    num_npus: 64
  max_packing_token_size: 22528
  n_samples_per_prompt: 16
  max_prompt_length: 2048
  verifier_function: [acc_for_dapo]
  mini_batch_size: 32
  clip_higher_enable: true
  clip_ratio_low: 0.2
  clip_ratio_high: 0.28
  overlong_buffer_enable: true
  overlong_buffer: 4096
  # To train without waiting for the longest answers, remove the # below. See docs/staleness.md.
  # max_staleness: 2

generate_config:
  infer_tensor_parallel_size: 4
  gpu_memory_utilization: 0.8
  enforce_eager: false
  offload_train_param: true
  offload_train_grad: true
  offload_train_optimizer: true
  sampling_config:
    max_tokens: 20480
