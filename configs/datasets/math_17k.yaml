# Maths problems for DAPO. Each already asks for the `Answer:` line that acc_for_dapo reads.
input: BytedTsinghua-SIA/DAPO-Math-17k
output_prefix: dataset/math_17k
tokenizer_name_or_path: Qwen/Qwen2.5-32B
handler_name: Math17kAlpacaStyleInstructionHandler
prompt_type: empty
dataset_additional_keys: [labels]
