# The A3 preset with short answers, and rollout experts placed by their load. See docs/rollout.md.
defaults: [grpo_deepseek_r1_671b_A3]

megatron_training:
  save: runs/grpo_deepseek_r1_671b_A3_eplb
  global_batch_size: 128

rl_config:
  init_kl_coef: 0.05

generate_config:
  eplb_token_collects: true
  eplb_token_save_path: runs/grpo_deepseek_r1_671b_A3_eplb
  sampling_config:
    max_tokens: 512
