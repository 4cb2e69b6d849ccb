# GRPO on DeepSeek-R1: 16 A3 nodes.
megatron_training:
  stage: ray_grpo
  device: npu
  hardware: A3
  model: deepseekv3_671b
  load: deepseek-ai/DeepSeek-R1
  data_path: BytedTsinghua-SIA/DAPO-Math-17k
  save: runs/grpo_deepseek_r1_671b_A3
  global_batch_size: 512
  train_iters: 200
  lr_decay_style: constant
  tensor_model_parallel_size: 4
  pipeline_model_parallel_size: 8
  expert_model_parallel_size: 8
  sequence_parallel: true
  moe_tp_extend_ep: true
  num_layer_list: 7,7,8,8,8,8,8,7
  swap_optimizer: true
  recompute_granularity: full
  recompute_method: uniform
  recompute_num_layers: 1
  use_distributed_optimizer: true
  use_fused_rmsnorm: true
  use_fused_swiglu: true
  use_fused_rotary_pos_emb: true
  moe_grouped_gemm: true

rl_config:
  actor_resource:
    num_npus: 256
  max_packing_token_size: 24576
  n_samples_per_prompt: 16
  max_prompt_length: 1024
  verifier_function: [acc_for_dapo]
  init_kl_coef: 0.2
  clip_ratio: 0.1

generate_config:
  infer_tensor_parallel_size: 4
  infer_expert_parallel_size: 64
  gpu_memory_utilization: 0.75  # HCCL's buffers take 8 GiB beside it
  enforce_eager: false
  offload_train_param: true
  offload_train_grad: true
  offload_train_optimizer: true
  sampling_config:
    max_tokens: 2048
