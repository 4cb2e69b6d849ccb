# The quick-start task with PPO. The critic starts as the actor with a new value head.
megatron_training:
  stage: ray_ppo
  device: cpu
  load: HuggingFaceTB/SmolLM2-135M-Instruct
  data_path: builtin:larger_number:train
  valid_data_path: builtin:larger_number:test
  global_batch_size: 8
  train_iters: 20
  bf16: false  # most laptop CPUs have no bf16 arithmetic
  lr_decay_style: constant

actor_config:
  lr: 3e-5

critic_config:
  lr: 5e-5

rl_config:
  n_samples_per_prompt: 8
  lam: 1.0  # the new critic is only a baseline, so its errors do not bias the gradient

generate_config:
  sampling_config:
    max_tokens: 4
