# DPO on the quick-start task: the larger number is chosen, the smaller rejected.
megatron_training:
  stage: dpo
  device: cpu
  load: HuggingFaceTB/SmolLM2-135M-Instruct
  data_path: builtin:larger_number:train
  valid_data_path: builtin:larger_number:test
  global_batch_size: 8
  train_iters: 12
  eval_iters: 4
  bf16: false  # most laptop CPUs have no bf16 arithmetic

actor_config:
  lr: 2e-5
  lr_decay_style: constant
