# On-policy distillation on a laptop's CPU: SmolLM2-360M teaches the 135M model on GSM8K's questions.
megatron_training:
  stage: ray_grpo
  device: cpu
  load: HuggingFaceTB/SmolLM2-135M-Instruct
  data_path: openai/gsm8k:main:train
  valid_data_path: openai/gsm8k:main:test
  global_batch_size: 8
  train_iters: 20
  eval_iters: 8
  bf16: true  # on a CPU with bf16 arithmetic, its products are four times as fast

actor_config:
  lr: 2e-4  # bf16 would round much of a smaller change away

teacher_config:
  load: HuggingFaceTB/SmolLM2-360M-Instruct

rl_config:
  rule_reward: false
  n_samples_per_prompt: 2  # they share their prompt, which makes a trained token cheaper

generate_config:
  sampling_config:
    max_tokens: 64  # every token has its own signal, so an answer need not end
