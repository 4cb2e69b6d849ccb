# DAPO on Qwen2.5-32B, with answers of up to 30k tokens: four A3 nodes.
defaults: [dapo_qwen25_32b_A2_20k]

megatron_training:
  save: runs/dapo_qwen25_32b_A3_32k
  hardware: A3

rl_config:
  max_packing_token_size: 32768
  # To train without waiting for the longest answers, remove the # below. See docs/staleness.md.
  # max_staleness: 2

generate_config:
  sampling_config:
    max_tokens: 30720
