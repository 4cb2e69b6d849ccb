# Maths problems for GRPO and PPO. The prompt asks for the frame that base_acc and math_verify_reward expect.
input: agentica-org/DeepScaleR-Preview-Dataset
output_prefix: dataset/deepscaler
tokenizer_name_or_path: Qwen/Qwen2.5-7B
handler_name: R1AlpacaStyleInstructionHandler
prompt_type: qwen_r1
map_keys: {prompt: problem, response: answer}
dataset_additional_keys: [labels]
