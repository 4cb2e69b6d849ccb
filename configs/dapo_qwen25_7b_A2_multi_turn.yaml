# ReTool on Qwen2.5-7B-Instruct: maths with a Python sandbox at $SANDBOX_URL. One A2 node.
megatron_training:
  stage: ray_dapo
  device: npu
  hardware: A2
  model: qwen25_7b
  load: Qwen/Qwen2.5-7B-Instruct  # ReTool itself starts from an SFT of this model on its traces
  data_path: BytedTsinghua-SIA/DAPO-Math-17k
  prompt_type: qwen_retool
  save: runs/dapo_qwen25_7b_A2_multi_turn
  global_batch_size: 32
  train_iters: 200
  lr_decay_style: constant
  tensor_model_parallel_size: 4
  sequence_parallel: true
  use_distributed_optimizer: true
  use_fused_rmsnorm: true
  use_fused_swiglu: true
  use_fused_rotary_pos_emb: true

rl_config:
  actor_resource:
    num_npus: 8
  max_packing_token_size: 24576
  n_samples_per_prompt: 8
  max_prompt_length: 2048
  verifier_function: [retool_reward]
  clip_higher_enable: true
  clip_ratio_low: 0.2
  clip_ratio_high: 0.28
  multi_turn_enable: true
  tool_config_path: ${here}/tools/retool_config.yaml
  max_tool_calls: 1
  max_parallel_calls: 1
  max_tool_response_length: 256
  max_total_response_length: 2048

generate_config:
  gpu_memory_utilization: 0.8
  enforce_eager: false
  offload_train_param: true
  offload_train_grad: true
  offload_train_optimizer: true
  sampling_config:
    max_tokens: 2048
