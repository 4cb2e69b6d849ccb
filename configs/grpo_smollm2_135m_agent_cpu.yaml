# The second half of `make demo-agent`: from rewards alone, the model learns which call answers a question.
# It starts from the model that sft_smollm2_135m_agent_cpu saved.
megatron_training:
  stage: ray_grpo
  device: cpu
  seed: 1
  load: runs/demo_agent/seed_${.seed}/sft/hf
  save: runs/demo_agent/seed_${.seed}/grpo
  data_path: runs/demo_agent/seed_${.seed}/data/train.jsonl
  valid_data_path: runs/demo_agent/seed_${.seed}/data/test.jsonl
  prompt_type: qwen  # SmolLM2's own template has no tools
  global_batch_size: 4
  no_shuffle: true  # each batch then has one question of each kind
  train_iters: 14
  bf16: false  # most laptop CPUs have no bf16 arithmetic

actor_config:
  lr: 2e-5
  lr_decay_style: constant

rl_config:
  tools: [examples/orders.py:look_up]
  max_tool_calls: 1
  n_samples_per_prompt: 12
  init_kl_coef: 0

generate_config:
  sampling_config:
    max_tokens: 48
    temperature: 1.25  # at 1, a column can drop out of the samples before it has been learned
