# The A3 preset with short answers, which counts each expert's tokens for an expert map. See docs/rollout.md.
defaults: [grpo_deepseek_r1_671b_A3]

megatron_training:
  save: runs/grpo_deepseek_r1_671b_A3_eplb
  global_batch_size: 128

rl_config:
  max_packing_token_size: 8192  # or its smaller batch would leave the pipeline idle
  init_kl_coef: 0.05

generate_config:
  enforce_eager: true  # tokens in a device graph cannot be counted
  expert_counts_path: ${megatron_training.save}/expert_counts
  sampling_config:
    max_tokens: 512
