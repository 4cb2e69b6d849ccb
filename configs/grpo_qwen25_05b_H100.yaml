# GRPO on Qwen2.5-0.5B and GSM8K: one H100.
megatron_training:
  stage: ray_grpo
  device: cuda
  hardware: H100
  model: qwen25_05b
  load: Qwen/Qwen2.5-0.5B-Instruct
  data_path: openai/gsm8k:main:train
  save: runs/grpo_qwen25_05b_H100
  global_batch_size: 32
  train_iters: 100
  lr_decay_style: constant
  valid_data_path: openai/gsm8k:main:test
  eval_interval: 20

rl_config:
  actor_resource:
    num_gpus: 1
  max_packing_token_size: 16384
  n_samples_per_prompt: 8
  max_prompt_length: 512
  verifier_function: [final_answer]
  init_kl_coef: 0.001

generate_config:
  enforce_eager: false
  sampling_config:
    max_tokens: 512
