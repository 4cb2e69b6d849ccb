# The quick-start task with DAPO: dynamic sampling, clip-higher and a token-level loss.
megatron_training:
  stage: ray_dapo
  device: cpu
  load: HuggingFaceTB/SmolLM2-135M-Instruct
  data_path: builtin:larger_number:train
  valid_data_path: builtin:larger_number:test
  global_batch_size: 8
  train_iters: 10
  bf16: false  # most laptop CPUs have no bf16 arithmetic

actor_config:
  lr: 2e-5
  lr_decay_style: constant

rl_config:
  n_samples_per_prompt: 8
  mini_batch_size: 4  # with one step an iteration, no ratio would ever be clipped
  clip_higher_enable: true
  clip_ratio_low: 0.2
  clip_ratio_high: 0.28
  filter_groups_enable: true
  filter_groups_max_batches: 2
  max_empty_iterations: 10  # once the task is solved, no group varies

generate_config:
  sampling_config:
    max_tokens: 4
