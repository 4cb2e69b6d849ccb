# GRPO on Qwen3.5-9B, with long answers: one A3 node.
megatron_training:
  stage: ray_grpo
  device: npu
  hardware: A3
  model: qwen35_9b
  load: Qwen/Qwen3.5-9B
  data_path: agentica-org/DeepScaleR-Preview-Dataset
  system_prompt: Put your final answer in \boxed{}.
  save: runs/grpo_qwen35_9b_A3
  global_batch_size: 32
  train_iters: 200
  lr_decay_style: constant
  tensor_model_parallel_size: 2
  pipeline_model_parallel_size: 2
  sequence_parallel: true
  use_distributed_optimizer: true
  use_fused_swiglu: true
  use_fused_rotary_pos_emb: true

rl_config:
  actor_resource:
    num_npus: 16
  max_packing_token_size: 10240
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
