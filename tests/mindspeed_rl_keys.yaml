# Every key that MindSpeed-RL 2.3 accepts. S: maths or data. P: layout, memory, speed or logging.
# H: a hardware hint, or a key that it never reads.
megatron_training:
  S:
    adam_beta1 adam_beta2 add_qkv_bias attention_bias attention_dropout beta_fast beta_slow bf16 clip_grad
    data_path dataloader_type dataset_additional_keys disable_bias_linear do_sample dpo_loss_type
    ffn_hidden_size finetune first_k_dense_replace full_shuffle_instruction_dataset global_batch_size
    group_query_attention hidden_dropout hidden_size high_freq_factor init_method_std is_instruction_dataset
    is_pairwise_dataset kv_channels kv_lora_rank load load_checkpoint_loosely lora_alpha lora_r
    lora_target_modules low_freq_factor lr lr_decay_style lr_warmup_fraction make_vocab_size_divisible_by
    max_position_embeddings min_lr mm_model model moe_aux_loss_coeff moe_ffn_hidden_size moe_layer_freq
    moe_router_enable_expert_bias moe_router_group_topk moe_router_load_balancing_type moe_router_num_groups
    moe_router_score_function moe_router_topk moe_router_topk_scaling_factor multi_latent_attention
    n_shared_experts no_load_optim no_load_rng no_shuffle norm_epsilon norm_topk_prob normalization
    num_attention_heads num_experts num_layers num_query_groups optimizer original_max_position_embeddings
    padded_vocab_size position_embedding_type pretrained_checkpoint prompt_type prompt_type_path q_lora_rank
    qk_head_dim qk_layernorm qk_pos_emb_head_dim ref_model refer_model_iter rope_scaling_factor
    rope_scaling_mscale rope_scaling_mscale_all_dim rope_scaling_original_max_position_embeddings
    rope_scaling_type rotary_base seed seq_aux seq_length skip_train spec split stage swiglu
    tokenizer_name_or_path tokenizer_padding_side tokenizer_type train_iters
    untie_embeddings_and_output_weights use_rotary_position_embeddings v_head_dim vocab_extra_ids weight_decay
  P:
    accumulate_allreduce_grads_in_fp32 attention_mask_type context_parallel_algo context_parallel_size
    ddp_bucket_size eval_interval eval_iters expert_model_parallel_size log_interval log_throughput
    lora_ckpt_filter micro_batch_size moe_tp_extend_ep no_check_for_nan_in_loss_and_grad no_pad_to_seq_lengths
    no_save_optim no_save_rng noop_layers npu_deterministic num_layer_list
    num_layers_per_virtual_pipeline_stage num_workers overlap_grad_reduce overlap_param_gather
    pipeline_model_parallel_size recompute_activation_function recompute_granularity recompute_method
    recompute_num_layers reset_attention_mask reset_position_ids save save_interval sequence_parallel
    swap_attention swap_optimizer tensor_model_parallel_size use_distributed_optimizer use_tp_pp_dp_mapping
    variable_seq_lengths
  H:
    ai_framework algorithm attention_softmax_in_fp32 coc_fused_kernel coc_mode coc_parallel_num
    distributed_backend enable_high_availability gemm_gradient_accumulation_fusion initial_loss_scale
    lora_fusion moe_alltoall_overlap_comm moe_grouped_gemm moe_permutation_async_comm
    moe_token_dispatcher_type no_bias_dropout_fusion no_gradient_accumulation_fusion no_masked_softmax_fusion
    no_shared_storage pad_to_multiple_of reuse_fp32_param shape_order tokenizer_not_use_fast transformer_impl
    use_ascend_coc use_cp_send_recv_overlap use_flash_attn use_fused_moe_token_permute_and_unpermute
    use_fused_ring_attention_update use_fused_rmsnorm use_fused_rotary_pos_emb use_fused_swiglu use_kv_cache
    use_mcore_models
rl_config:
  S:
    adv_estimator clip_higher_enable clip_ratio clip_ratio_high clip_ratio_low cliprange_value entropy_coeff
    epochs filter_groups_enable filter_groups_max_batches filter_groups_metric filter_groups_train_batch_size
    gamma init_kl_coef integrated_mode_config.ref_model_load_path is_multimodal kl_ctrl_type kl_horizon
    kl_penalty kl_target lam max_parallel_calls max_prompt_length max_tool_calls max_tool_response_length
    max_total_response_length mini_batch_size multi_turn_enable n_samples_per_prompt overlong_buffer
    overlong_buffer_enable overlong_buffer_penalty_factor partial_rollout_max_split
    require_max_age_all_finished rollout_max_tokens rule_reward shuffle_mini_batch token_level_loss
    tool_config_path tool_parser_format tool_response_truncate_side use_kl_in_reward verifier_function
    verifier_weight
  P:
    actor_dynamic_max_batch_size actor_forward_micro_batch_size actor_max_packing_token_size
    actor_resource.num_npus async_engine colocate_actor_and_vit critic_resource.num_npus
    dynamic_max_batch_size guarantee_order log_max_throughput max_packing_token_size
    ref_dynamic_max_batch_size ref_forward_micro_batch_size ref_max_packing_token_size
    reference_resource.num_npus reuse_image_embeds reward_resource.num_npus share_backbone swanlab_exp_name
    swanlab_mode swanlab_project swanlab_save_dir update_dynamic_max_batch_size update_max_packing_token_size
    use_dp_batch_balance use_dynamic_bsz use_integrated_worker use_remove_padding use_swanlab use_tensorboard
    use_wandb vit_forward_micro_batch_size vit_resource.num_npus wandb_exp_name wandb_project wandb_save_dir
  H:
    actor_image_embeds_dispatch_size actor_logprob_dispatch_size actor_rollout_dispatch_size
    actor_update_dispatch_size adv_dispatch_size advantage_whiten beta blocking critic_update_dispatch_size
    critic_value_dispatch_size data_strategy dynamic_sampling_dispatch_size hccl_buffersize kl_dispatch_size
    num_cpus_for_local_task num_cpus_for_placement_group num_samples_per_step ref_dispatch_size
    reward_dispatch_size runtime_env_path tp_split_expert transfer_queue_data_shard_num
    transfer_queue_data_shard_port_base verifier_parallel verifier_timeout zmq_communication
generate_config:
  S:
    dtype limit_mm_image_per_prompt limit_mm_video_per_prompt max_model_len sampling_config.max_tokens
    sampling_config.min_p sampling_config.seed sampling_config.temperature sampling_config.top_k
    sampling_config.top_p
  P:
    enable_expert_parallel enable_prefix_caching gpu_memory_utilization infer_expert_parallel_size
    infer_pipeline_parallel_size infer_tensor_parallel_size max_num_batched_tokens max_num_seqs
    offload_train_grad offload_train_optimizer offload_train_param trust_remote_code
  H:
    ascend_scheduler_config_enabled data_parallel_size enforce_eager eplb_token_collects eplb_token_save_path
    expert_map_path num_scheduler_steps sampling_config.detokenize sampling_config.logprobs
    tokenizer_name_or_path torchair_graph
msprobe_config:
  H:
    actor_infer_dump actor_train_dump configurations_dump critic_train_dump dump_path key_data_dump msprobe
    reference_dump step_end step_start token_range_end token_range_start
actor_config:
  S:
    adam_beta1 adam_beta2 clip_grad finetune load lr lr_decay_style lr_warmup_fraction min_lr model
    no_load_optim no_load_rng num_layers weight_decay
  P:
    attention_mask_type context_parallel_algo context_parallel_size expert_model_parallel_size
    micro_batch_size moe_tp_extend_ep no_save_optim no_save_rng noop_layers num_layer_list
    pipeline_model_parallel_size recompute_granularity recompute_method recompute_num_layers save
    tensor_model_parallel_size
  H:
    gemm_gradient_accumulation_fusion initial_loss_scale
critic_config:
  S:
    adam_beta1 adam_beta2 clip_grad finetune load lr lr_decay_style lr_warmup_fraction min_lr model
    no_load_optim no_load_rng weight_decay
  P:
    micro_batch_size pipeline_model_parallel_size save tensor_model_parallel_size
model:
  S:
    add_qkv_bias attention_bias attention_dropout beta_fast beta_slow disable_bias_linear ffn_hidden_size
    first_k_dense_replace group_query_attention hidden_dropout hidden_size high_freq_factor init_method_std
    kv_channels kv_lora_rank low_freq_factor make_vocab_size_divisible_by max_position_embeddings
    moe_aux_loss_coeff moe_ffn_hidden_size moe_layer_freq moe_router_enable_expert_bias moe_router_group_topk
    moe_router_load_balancing_type moe_router_num_groups moe_router_score_function moe_router_topk
    moe_router_topk_scaling_factor multi_latent_attention n_shared_experts norm_epsilon norm_topk_prob
    normalization num_attention_heads num_experts num_layers num_query_groups original_max_position_embeddings
    padded_vocab_size position_embedding_type q_lora_rank qk_head_dim qk_layernorm qk_pos_emb_head_dim
    rope_scaling_factor rope_scaling_mscale rope_scaling_mscale_all_dim
    rope_scaling_original_max_position_embeddings rope_scaling_type rotary_base seq_aux spec swiglu
    untie_embeddings_and_output_weights use_rotary_position_embeddings v_head_dim
  H:
    attention_softmax_in_fp32 moe_grouped_gemm moe_permutation_async_comm moe_token_dispatcher_type
    no_gradient_accumulation_fusion use_fused_moe_token_permute_and_unpermute use_mcore_models
profiler_config:
  H:
    integrated.mstx integrated.profile integrated.profile_analysis integrated.profile_export_type
    integrated.profile_level integrated.profile_ranks integrated.profile_record_shapes
    integrated.profile_save_path integrated.profile_step_end integrated.profile_step_start
    integrated.profile_with_cpu integrated.profile_with_memory integrated.profile_with_module
    integrated.profile_with_npu integrated.stage
datasets:
  S:
    append_eod dataset_additional_keys enable_thinking handler_name input interleave_probs json_keys
    keep_newlines make_vocab_size_divisible_by map_keys merge_file merge_group_keys neat_pack pack
    pad_vocab_size_to placeholder_token prompt_type prompt_type_path reward_tokens script_data_dir seed
    seq_length split_sentences tokenizer_name_or_path tokenizer_type vocab_file
  P:
    cache_dir log_interval n_subs output_prefix overwrite_cache streaming workers
  H:
    dataset_impl tokenizer_not_use_fast
runtime_env:
  H:
    env_vars.RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES env_vars.TOKENIZERS_PARALLELISM
    env_vars.NCCL_DEBUG env_vars.PYTORCH_NPU_ALLOC_CONF env_vars.HCCL_CONNECT_TIMEOUT
    env_vars.HCCL_EXEC_TIMEOUT env_vars.HCCL_IF_BASE_PORT env_vars.CUDA_DEVICE_MAX_CONNECTIONS
    env_vars.HYDRA_FULL_ERROR env_vars.VLLM_DP_SIZE env_vars.USING_LCCL_COM env_vars.HCCL_BUFFSIZE
    env_vars.VLLM_USE_V1 env_vars.VLLM_VERSION env_vars.VLLM_ASCEND_ENABLE_TOPK_OPTIMIZE
    env_vars.VLLM_ASCEND_ACL_OP_INIT_MODE env_vars.VLLM_ASCEND_ENABLE_NZ env_vars.TASK_QUEUE_ENABLE
    env_vars.CPU_AFFINITY_CONF env_vars.LCAL_COMM_ID
tools:
  S:
    class_name config.default_language config.default_timeout config.memory_limit_mb
    config.retrieval_service_url config.sandbox_fusion_url config.timeout config.topk config.type tool_schema
  P:
    config.enable_global_rate_limit config.num_workers config.rate_limit
