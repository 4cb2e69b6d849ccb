# GRPO on Qwen3.5-9B, with long answers: one node of 8 H100s.
megatron_training:
  stage: ray_grpo
  device: cuda
  hardware: H100
  model: qwen35_9b
  load: Qwen/Qwen3.5-9B
  data_path: agentica-org/DeepScaleR-Preview-Dataset
  system_prompt: Put your final answer in \boxed{}.
  save: runs/grpo_qwen35_9b_8xH100
  global_batch_size: 32
  train_iters: 200
  lr_decay_style: constant
  tensor_model_parallel_size: 4
  sequence_parallel: true
  use_distributed_optimizer: true

rl_config:
  actor_resource:
    num_gpus: 8
  max_packing_token_size: 24576
  n_samples_per_prompt: 8
  max_prompt_length: 2048
  verifier_function: [math_verify_reward]
  init_kl_coef: 0.01
  # To train without waiting for the longest answers, remove the # below. See docs/staleness.md.
  # max_staleness: 2

generate_config:
  gpu_memory_utilization: 0.8
  enforce_eager: false
  offload_train_param: true
  offload_train_grad: true
  offload_train_optimizer: true
  sampling_config:
    max_tokens: 8192
