# The first half of `make demo-agent`: SmolLM2-135M learns to write a tool call and to repeat its result.
# Write the rows first: python examples/orders.py runs/demo_agent/seed_1/data 1
megatron_training:
  stage: sft
  device: cpu
  seed: 1
  load: HuggingFaceTB/SmolLM2-135M-Instruct
  save: runs/demo_agent/seed_${.seed}/sft
  data_path: runs/demo_agent/seed_${.seed}/data/traces.jsonl
  prompt_type: qwen  # SmolLM2's own template has no tools
  global_batch_size: 4
  no_shuffle: true  # each batch then shows each column once
  train_iters: 16
  bf16: false  # most laptop CPUs have no bf16 arithmetic

actor_config:
  lr: 2e-4  # it decays to 0, so the last batch does not leave a favourite column
