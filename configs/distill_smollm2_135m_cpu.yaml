# On-policy distillation on a laptop's CPU: SmolLM2-360M teaches the 135M model on GSM8K's questions.
megatron_training:
  stage: ray_grpo
  device: cpu
  load: HuggingFaceTB/SmolLM2-135M-Instruct
  data_path: openai/gsm8k:main:train
  valid_data_path: openai/gsm8k:main:test
  global_batch_size: 8
  train_iters: 100
  eval_iters: 32  # with fewer questions, the evaluation's noise hides much of the gain
  bf16: true  # on a CPU with bf16 arithmetic, its products are four times as fast
  lora_target_modules: all-linear  # in bf16, whole weights would round much of a small change away
  lora_r: 16
  lora_alpha: 32

actor_config:
  lr: 7e-4

teacher_config:
  load: HuggingFaceTB/SmolLM2-360M-Instruct

rl_config:
  rule_reward: false
  n_samples_per_prompt: 4  # they share their prompt, which makes a trained token cheaper
  mini_batch_size: 4

generate_config:
  sampling_config:
    max_tokens: 64  # every token has its own signal, so an answer need not end
