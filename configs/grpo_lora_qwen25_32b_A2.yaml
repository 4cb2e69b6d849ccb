# R1-Zero on Qwen2.5-32B with LoRA: one A2 node.
megatron_training:
  stage: ray_grpo
  device: npu
  hardware: A2
  model: qwen25_32b
  load: Qwen/Qwen2.5-32B
  data_path: agentica-org/DeepScaleR-Preview-Dataset
  prompt_type: qwen_r1
  save: runs/grpo_lora_qwen25_32b_A2
  global_batch_size: 32
  train_iters: 200
  lora_target_modules: [linear_qkv, linear_proj, linear_fc1, linear_fc2]
  lora_r: 128
  lora_alpha: 128
  lr: 3e-5
  lr_decay_style: constant
  tensor_model_parallel_size: 4
  pipeline_model_parallel_size: 2
  sequence_parallel: true
  use_distributed_optimizer: true
  use_fused_rmsnorm: true
  use_fused_swiglu: true
  use_fused_rotary_pos_emb: true

rl_config:
  actor_resource:
    num_npus: 8
  max_packing_token_size: 8192
  n_samples_per_prompt: 8
  max_prompt_length: 2048
  verifier_function: [math_verify_reward]
  init_kl_coef: 0.001

generate_config:
  infer_tensor_parallel_size: 4
  gpu_memory_utilization: 0.8
  enforce_eager: false
  offload_train_param: true
  offload_train_grad: true
  offload_train_optimizer: true
  sampling_config:
    max_tokens: 2048
