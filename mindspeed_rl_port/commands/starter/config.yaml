# GRPO teaches a small model to answer correctly and briefly. It runs on a laptop's CPU.
# ${here} is this file's folder. docs/keys.md lists every key.
megatron_training:
  stage: ray_grpo                            # or ray_dapo, ray_ppo, dpo, sft
  load: HuggingFaceTB/SmolLM2-135M-Instruct  # a Hugging Face folder or hub id
  data_path: ${here}/train.jsonl
  valid_data_path: ${here}/valid.jsonl       # scored before and after training
  save: ${here}/run                          # the trained model goes to run/hf
  device: cpu                                # or cuda, npu
  bf16: false                                # most laptop CPUs have no bf16 arithmetic
  global_batch_size: 4                       # prompts in an iteration
  train_iters: 8

actor_config:
  lr: 2e-5                                   # a large model needs about 1e-6
  lr_decay_style: constant

rl_config:
  verifier_function: ${here}/reward.py:reward
  n_samples_per_prompt: 8                    # the answers to one prompt are compared with each other
  init_kl_coef: 0                            # above 0, a reference model holds the policy near its start

generate_config:
  sampling_config:
    max_tokens: 32
