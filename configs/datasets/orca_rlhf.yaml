# Preference pairs for DPO.
input: Intel/orca_dpo_pairs
output_prefix: dataset/orca_rlhf
tokenizer_name_or_path: Qwen/Qwen3-30B-A3B
handler_name: AlpacaStylePairwiseHandler
prompt_type: qwen3
enable_thinking: true
map_keys: {prompt: question, system: system}
seq_length: 4096
