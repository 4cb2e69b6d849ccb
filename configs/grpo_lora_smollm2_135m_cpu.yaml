# The quick start with LoRA: SmolLM2-135M's adapters learn which of two numbers is larger, on a laptop's CPU.
megatron_training:
  stage: ray_grpo
  device: cpu
  load: HuggingFaceTB/SmolLM2-135M-Instruct
  data_path: builtin:larger_number:train
  valid_data_path: builtin:larger_number:test
  global_batch_size: 8
  train_iters: 15
  bf16: false  # most laptop CPUs have no bf16 arithmetic
  lora_target_modules: all-linear
  lora_r: 8
  lora_alpha: 16

actor_config:
  lr: 5e-4
  lr_decay_style: constant

rl_config:
  n_samples_per_prompt: 8
  init_kl_coef: 0

generate_config:
  sampling_config:
    max_tokens: 4
