# PPO on Qwen2.5-32B: two A3 nodes. The critic has the same layout and devices.
megatron_training:
  stage: ray_ppo
  device: npu
  hardware: A3
  model: qwen25_32b
  load: Qwen/Qwen2.5-32B
  data_path: agentica-org/DeepScaleR-Preview-Dataset
  prompt_type: qwen_math_r1
  save: runs/ppo_qwen25_32b_A3
  global_batch_size: 128
  train_iters: 200
  lr_decay_style: constant
  tensor_model_parallel_size: 8
  sequence_parallel: true
  swap_optimizer: true
  use_distributed_optimizer: true
  use_fused_rmsnorm: true
  use_fused_swiglu: true
  use_fused_rotary_pos_emb: true

critic_config:
  lr: 5e-6

rl_config:
  actor_resource:
    num_npus: 32
  max_packing_token_size: 8192
  n_samples_per_prompt: 8
  max_prompt_length: 2048
  verifier_function: [acc_for_ppo]
  lam: 1

generate_config:
  infer_tensor_parallel_size: 8
  gpu_memory_utilization: 0.8
  enforce_eager: false
  offload_train_param: true
  offload_train_grad: true
  offload_train_optimizer: true
  sampling_config:
    max_tokens: 2048
