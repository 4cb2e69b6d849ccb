# R1-Zero on Qwen2.5-7B: one node of 8 H100s.
megatron_training:
  stage: ray_grpo
  device: cuda
  hardware: H100
  model: qwen25_7b
  load: Qwen/Qwen2.5-7B
  data_path: agentica-org/DeepScaleR-Preview-Dataset
  prompt_type: qwen_math_r1
  save: runs/grpo_qwen25_7b_8xH100
  global_batch_size: 32
  train_iters: 200
  lr_decay_style: constant
  tensor_model_parallel_size: 2
  sequence_parallel: true
  use_distributed_optimizer: true

rl_config:
  actor_resource:
    num_gpus: 8
  max_packing_token_size: 12288
  n_samples_per_prompt: 8
  max_prompt_length: 2048
  verifier_function: [math_17k_acc]
  init_kl_coef: 0.001

generate_config:
  gpu_memory_utilization: 0.8
  enforce_eager: false
  offload_train_param: true
  offload_train_grad: true
  offload_train_optimizer: true
  sampling_config:
    max_tokens: 2048
