# R1-Zero on Qwen2.5-7B with LoRA: one H100.
megatron_training:
  stage: ray_grpo
  device: cuda
  hardware: H100
  model: qwen25_7b
  load: Qwen/Qwen2.5-7B
  data_path: agentica-org/DeepScaleR-Preview-Dataset
  prompt_type: qwen_math_r1
  save: runs/grpo_lora_qwen25_7b_H100
  global_batch_size: 32
  train_iters: 200
  lora_target_modules: all-linear
  lora_r: 32
  lora_alpha: 32
  lr: 3e-5
  lr_decay_style: constant

rl_config:
  actor_resource:
    num_gpus: 1
  max_packing_token_size: 8192
  n_samples_per_prompt: 8
  max_prompt_length: 2048
  verifier_function: [math_17k_acc]
  init_kl_coef: 0.001

generate_config:
  gpu_memory_utilization: 0.65  # the actor stays on the device, beside vLLM
  enforce_eager: false
  sampling_config:
    max_tokens: 2048
