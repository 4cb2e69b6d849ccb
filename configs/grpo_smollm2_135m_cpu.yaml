# The quick start: SmolLM2-135M learns which of two numbers is larger, on a laptop's CPU.
megatron_training:
  stage: ray_grpo
  device: cpu
  load: HuggingFaceTB/SmolLM2-135M-Instruct
  data_path: builtin:larger_number:train
  valid_data_path: builtin:larger_number:test
  global_batch_size: 8
  train_iters: 15
  bf16: false  # most laptop CPUs have no bf16 arithmetic

actor_config:
  lr: 3e-5
  lr_decay_style: constant

rl_config:
  n_samples_per_prompt: 8
  init_kl_coef: 0

generate_config:
  sampling_config:
    max_tokens: 4
