"""The usual names of TRL and verl. They are explained and never accepted, since their units often differ."""

import re

# By section: a key of ours, their names for it, and anything that differs.
# A name matches the end of a dotted key, and the longest match wins.
_NAMES: dict[str, list[tuple[str, ...]]] = {
    "megatron_training": [
        (
            "load",
            "model_name_or_path model_name model_path model_id base_model "
            "pretrained_model_name_or_path model.path model.name model.name_or_path "
            "model.partial_pretrain",
        ),
        ("load", "model", "for a folder or a hub id. megatron_training.model selects a model block"),
        ("load", "model_revision", "as in owner/name@revision"),
        ("tokenizer_name_or_path", "tokenizer tokenizer_path tokenizer_name processing_class"),
        (
            "data_path",
            "dataset datasets dataset_name dataset_path train_dataset train_data train_file train_files",
        ),
        ("data_path", "dataset_config dataset_train_split", "as in owner/name:config:split"),
        ("valid_data_path", "eval_dataset eval_data val_data val_files val_file validation_file test_file"),
        ("valid_data_path", "dataset_test_split", "as in owner/name:config:split"),
        ("data_weights", "dataset_weights interleave_probs"),
        (
            "map_keys",
            "prompt_key response_key input_key label_key dataset_text_field",
            "as in `{prompt: question, response: answer}`",
        ),
        ("chat_template_kwargs", "apply_chat_template_kwargs"),
        (
            "prompt_type",
            "chat_template chat_template_path custom_chat_template template",
            "for a named template. Unset, the tokenizer's own is used",
        ),
        ("system_prompt", "system_message"),
        ("seq_length", "max_length max_seq_length max_seq_len cutoff_len"),
        ("no_shuffle", "shuffle_dataset data.shuffle", "which means the opposite"),
        ("save", "output_dir save_dir save_path checkpoint_dir default_local_dir logging_dir"),
        ("save_interval", "save_steps save_freq save_strategy"),
        (
            "keep_checkpoints",
            "save_total_limit max_actor_ckpt_to_keep max_critic_ckpt_to_keep max_ckpt_to_keep",
        ),
        ("no_save_optim", "save_only_model"),
        (
            "resume",
            "resume_from_checkpoint resume_mode resume_from_path overwrite_output_dir",
            "whose default goes on from the last checkpoint in `save`",
        ),
        ("metric_for_best_checkpoint", "metric_for_best_model load_best_model_at_end greater_is_better"),
        ("eval_interval", "eval_steps eval_strategy evaluation_strategy test_freq"),
        ("eval_iters", "val_max_samples max_eval_samples", "which counts batches"),
        ("train_iters", "max_steps total_training_steps num_steps total_steps train_steps"),
        (
            "train_iters",
            "num_train_epochs total_epochs num_epochs max_epochs",
            "set to epochs x rows / global_batch_size",
        ),
        ("global_batch_size", "train_batch_size batch_size gen_batch_size"),
        (
            "global_batch_size",
            "gradient_accumulation_steps generation_batch_size steps_per_generation",
            "for the prompts of an iteration. Gradients are accumulated as needed",
        ),
        (
            "micro_batch_size",
            "per_device_train_batch_size",
            "for what a device takes at once, and megatron_training.global_batch_size for the whole batch",
        ),
        ("micro_batch_size", "ppo_micro_batch_size ppo_micro_batch_size_per_gpu micro_batch_size_per_gpu"),
        ("seed", "data_seed data_loader_seed"),
        ("device", "use_cpu no_cuda"),
        (
            "bf16",
            "fp16 torch_dtype model_dtype dtype mixed_precision",
            "which is false for fp32. There is no fp16 training",
        ),
        ("npu_deterministic", "full_determinism", "on any device"),
        (
            "recompute_granularity",
            "gradient_checkpointing enable_gradient_checkpointing activation_checkpointing "
            "gradient_checkpointing_kwargs",
            "set to full, with recompute_method=uniform and recompute_num_layers=1",
        ),
        ("swap_attention", "activation_offloading enable_activation_offload"),
        (
            "use_distributed_optimizer",
            "deepspeed fsdp fsdp_size zero_stage",
            "to shard the optimizer, and tensor_model_parallel_size to shard the weights",
        ),
        ("tensor_model_parallel_size", "tensor_parallel_size tp_size"),
        ("pipeline_model_parallel_size", "pipeline_parallel_size pp_size"),
        ("expert_model_parallel_size", "expert_parallel_size ep_size"),
        ("context_parallel_size", "ulysses_sequence_parallel_size cp_size"),
        (
            "num_layers_per_virtual_pipeline_stage",
            "virtual_pipeline_model_parallel_size",
            "which counts a chunk's layers",
        ),
        ("moe_aux_loss_coeff", "router_aux_loss_coef"),
        ("dpo_label_smoothing", "label_smoothing"),
        (
            "lora_target_modules",
            "use_peft peft_config lora_config use_lora lora target_modules",
            "which switches LoRA on, as with all-linear. lora_r and lora_alpha size it",
        ),
        (
            "lora_target_modules",
            "lora_target_parameters target_parameters",
            "where experts are named as layers are, such as experts.up_proj",
        ),
        ("lora_target_modules", "exclude_modules", "which names only the layers to adapt"),
        ("lora_r", "lora_rank lora.rank lora.r peft_config.r", "with lora_target_modules"),
        ("lora_alpha", "lora.alpha"),
        ("load", "lora_adapter_path adapter_path", "which may name a PEFT folder"),
    ],
    "teacher_config": [
        (
            "load",
            "teacher teacher_model teacher_model_name_or_path teacher_model_path distillation.enabled",
            "which switches distillation on",
        ),
        ("load", "teacher_model_revision", "as in owner/name@revision"),
    ],
    "actor_config": [
        ("lr", "learning_rate"),
        ("lr_decay_style", "lr_scheduler_type lr_scheduler lr_schedule warmup_style"),
        ("lr_warmup_fraction", "warmup_ratio lr_warmup_steps_ratio warmup_steps_ratio"),
        (
            "lr_warmup_fraction",
            "warmup_steps lr_warmup_steps lr_warmup_iters",
            "set to the steps / train_iters",
        ),
        ("min_lr", "min_lr_ratio lr_scheduler_kwargs", "which is a rate, not a ratio"),
        ("clip_grad", "max_grad_norm grad_clip"),
        ("adam_eps", "adam_epsilon"),
        ("adam_beta1", "betas", "and adam_beta2"),
    ],
    "rl_config": [
        ("n_samples_per_prompt", "num_generations group_size rollout_n n_samples n"),
        ("eval_samples", "num_generations_eval val_kwargs.n"),
        (
            "max_prompt_length",
            "prompt_length filter_overlong_prompts data.truncation",
            "which drops longer prompts",
        ),
        ("mini_batch_size", "ppo_mini_batch_size num_mini_batches", "which counts prompts"),
        ("epochs", "num_iterations ppo_epochs num_ppo_epochs"),
        ("shuffle_mini_batch", "actor.shuffle critic.shuffle"),
        (
            "adv_estimator",
            "scale_rewards norm_adv_by_std_in_grpo",
            "set to dr_grpo to leave advantages unscaled",
        ),
        ("policy_loss", "loss_mode importance_sampling_level"),
        ("policy_loss", "loss_type", "and token_level_loss. DPO's is megatron_training.dpo_loss_type"),
        ("token_level_loss", "loss_agg_mode"),
        ("clip_ratio", "epsilon cliprange clip_range"),
        ("clip_ratio_high", "epsilon_high", "with clip_higher_enable=true and clip_ratio_low"),
        ("clip_ratio_dual", "clip_ratio_c"),
        (
            "importance_sampling_cap",
            "vllm_importance_sampling_cap vllm_importance_sampling_clip_max "
            "vllm_importance_sampling_correction tis_imp_ratio_cap rollout_is_threshold",
        ),
        (
            "importance_sampling_cap",
            "rollout_is rollout_correction vllm_importance_sampling_mode",
            "to truncate each token's weight, or importance_sampling_range to mask it",
        ),
        ("routing_replay", "router_replay enable_rollout_routing_replay use_rollout_routing_replay"),
        (
            "importance_sampling_range",
            "rollout_rs rollout_rs_threshold rollout_is_threshold_lower vllm_importance_sampling_clip_min",
            "as in [0.5, 5], which masks single tokens and never a whole response",
        ),
        ("max_staleness", "max_off_policy_threshold max_off_policy_steps", "which counts weight versions"),
        (
            "max_staleness",
            "staleness_threshold",
            "which counts weight versions. groups_in_flight bounds the samples that are ahead",
        ),
        ("max_staleness", "partial_rollout async_training colocate_async", "set to 1 or more"),
        ("groups_in_flight", "num_warmup_batches", "which counts prompts"),
        ("mini_batch_size", "require_batches", "with global_batch_size for the prompts between two syncs"),
        (
            "rollout_resource.num_npus",
            "hybrid_engine separate_async rollout.nnodes rollout.n_gpus_per_node vllm_mode",
            "to give rollout devices of its own, with max_staleness to overlap it with training",
        ),
        (
            "max_staleness",
            "trainer_mode",
            "for asynchronous training, and rollout_resource.num_npus for separate devices",
        ),
        ("distill_coef", "distillation_loss_coef"),
        ("rule_reward", "use_task_rewards", "set to false to learn from the teacher alone"),
        (
            "teacher_resource.num_npus",
            "distillation.nnodes distillation.n_gpus_per_node teacher_model.num_replicas",
            "for the devices of all nodes together",
        ),
        ("entropy_coeff", "entropy_coef"),
        ("init_kl_coef", "kl_coef kl_coeff kl_loss_coef use_kl_loss"),
        ("init_kl_coef", "beta", "for the KL term, or rl_config.beta in DPO"),
        ("kl_penalty", "kl_loss_type kl_estimator"),
        ("kl_ctrl_type", "kl_ctrl.type"),
        ("kl_target", "target_kl"),
        ("kl_horizon", "horizon"),
        (
            "verifier_function",
            "reward_funcs reward_func reward_fn reward_function reward_functions "
            "custom_reward_function custom_reward_function.path custom_reward_function.name",
            "as in reward.py:name",
        ),
        ("verifier_weight", "reward_weights"),
        ("multi_turn_enable", "multi_turn.enable"),
        ("max_tool_calls", "max_tool_calling_iterations max_user_turns"),
        ("max_tool_calls", "max_assistant_turns max_turns", "which counts rounds of calls, so one less"),
        (
            "tool_config_path",
            "multi_turn.tool_config_path function_tool_path mcp_servers mcp_servers_config_path",
            "with multi_turn_enable=true",
        ),
        (
            "tool_response_truncate_side",
            "multi_turn.tool_response_truncate_side",
            "where left and right name the part that is kept, and not the part that is cut",
        ),
        ("episode_concurrency", "agent.num_workers", "which counts episodes"),
        ("tool_parser_format", "multi_turn.format"),
        ("environment", "environment_factory"),
        ("agent", "rollout_func default_agent_loop agent_loop_config_path", "which names a function"),
        ("verifier_concurrency", "max_concurrent"),
        ("filter_groups_enable", "filter_groups.enable"),
        ("filter_groups_metric", "filter_groups.metric"),
        ("filter_groups_max_batches", "max_num_gen_batches"),
        ("overlong_buffer_enable", "overlong_buffer.enable overlong_buffer_cfg.enable"),
        ("overlong_buffer", "overlong_buffer.len overlong_buffer_cfg.len"),
        ("overlong_buffer_penalty_factor", "penalty_factor"),
        ("use_remove_padding", "packing padding_free"),
        ("max_packing_token_size", "ppo_max_token_len_per_gpu log_prob_max_token_len_per_gpu"),
        ("actor_forward_micro_batch_size", "log_prob_micro_batch_size log_prob_micro_batch_size_per_gpu"),
        (
            "ref_forward_micro_batch_size",
            "ref.log_prob_micro_batch_size ref.log_prob_micro_batch_size_per_gpu",
        ),
        (
            "actor_resource.num_npus",
            "n_gpus_per_node nnodes num_processes",
            "for the devices of all nodes together",
        ),
        ("use_wandb", "report_to logger", "or use_swanlab. TensorBoard is on by default"),
        ("wandb_project", "project project_name"),
        ("wandb_exp_name", "run_name experiment_name"),
        ("log_rollouts", "log_completions num_completions_to_print log_val_generations rollout_data_dir"),
    ],
    "generate_config": [
        ("backend", "use_vllm rollout.name"),
        (
            "sampling_config.max_tokens",
            "max_completion_length max_response_length response_length max_new_tokens",
            "for one turn, and rl_config.max_total_response_length for all of an agent's",
        ),
        ("sampling_config.stop", "stop_strings stop_sequences stop_words"),
        ("sampling_config.stop_token_ids", "eos_token eos_token_id stop_token_id"),
        ("sampling_config", "generation_kwargs sampling_params generation_config"),
        ("max_model_len", "vllm_max_model_length vllm_max_model_len"),
        ("dtype", "rollout.dtype"),
        ("gpu_memory_utilization", "vllm_gpu_memory_utilization"),
        ("infer_tensor_parallel_size", "vllm_tensor_parallel_size rollout.tensor_model_parallel_size"),
        ("infer_pipeline_parallel_size", "rollout.pipeline_model_parallel_size"),
        ("infer_expert_parallel_size", "rollout.expert_parallel_size"),
        ("offload_train_param", "param_offload"),
        ("offload_train_grad", "grad_offload"),
        ("offload_train_optimizer", "optimizer_offload"),
    ],
}
OUR_KEYS = {
    name: (f"{section}.{key}", "".join(f", {remark}" for remark in remarks))
    for section, rows in _NAMES.items()
    for key, names, *remarks in rows
    for name in names.split()
}

# What has no key here, by a pattern for its names.
_NO_KEY = {
    r"lora[._]dropout|(\b|_)(rslora|dora)\b|lora\.type|lora_\w_init": "LoRA is plain, with no dropout.",
    r"modules_to_save": "With LoRA, only adapters and a critic's value head are trained.",
    r"lora\.merge": "Samplers apply adapters unmerged, and hf/ holds the merged model.",
    r"(parameter|weight)_sync_steps?$|vllm_sync_frequency": "Weights are sent after every iteration.",
    r"max_off_policy_strategy": "An update waits for a group that would be too stale, and drops none.",
    r"bypass_mode|rollout_correction\.loss_type": "The loss clips against the trainer's own log-probs.",
    r"rollout_is_batch_normalize": "Importance weights are not normalised.",
    r"vllm_server_": "The run starts its samplers. rl_config.rollout_resource.num_npus sets them apart.",
    r"\blmbda|seq_kd|loss_top_k|teacher_(top_k|temperature)|distillation_loss\.(?!distillation|use_task)": (
        "Distillation is the reverse KL on the actor's own samples, weighted by rl_config.distill_coef."
    ),
    r"teacher_(model_)?server|teacher_model\.inference\.|teacher_key|teacher_model_init": (
        "The run loads one teacher as it loads the actor. teacher_config gives its weights and layout."
    ),
    r"teacher_tokenizer|\b(use_)?uld_": "The teacher must have the actor's vocabulary.",
    r"\bqlora|load_in_[48]bit|bnb_|quantization": "Training a quantised model is not supported.",
    r"\binteraction_": "A simulated user is part of an agent, which rl_config.agent names: docs/agents.md.",
    r"tokenization_sanity_check|use_inference_chat_template": "Turns keep their sampled ids: docs/turns.md.",
    r"return_raw_chat": "An agent always gets the row's messages.",
    r"rollout\.mode$": "Episodes always run side by side.",
    r"image_key|video_key|multi_?modal|_vision": "Multimodal training is not supported.",
    r"(reward|verifier)_kwargs(?!\.overlong)": "Bind them with functools.partial in the reward's file.",
    r"profiler\.": "Profiling is set in profiler_config: docs/profiling.md.",
    r"val_only": "Run `msrl eval`.",
    r"val_before_train|eval_on_start|do_eval": "Held-out rows are always scored before and after training.",
    r"val_kwargs(?!\.n$)": "Evaluation is greedy. rl_config.eval_samples adds sampled answers.",
    r"logging_(steps|strategy|first_step)": "Every iteration is logged.",
    r"(completion|assistant)_only_loss": "Only the assistant's replies are ever trained.",
    r"attn_implementation|use_liger": "The device's kernels are chosen for you: docs/devices.md.",
    r"push_to_hub|\bhub_": "Nothing is uploaded. The trained model is in the run folder's hf/.",
    r"(repetition|presence|frequency)_penalty": "Sampling has no such penalty.",
    r"\boptim$": "The optimizer is always AdamW.",
}
NO_KEY = {re.compile(pattern): text for pattern, text in _NO_KEY.items()}

# verl's sections whose names are also those of keys, ours or TRL's.
THEIR_SECTIONS = (
    "agent",
    "algorithm",
    "async_training",
    "colocate_async",
    "lora",
    "model",
    "optim",
    "peft_config",
    "rollout_correction",
    "separate_async",
    "teacher_model",
    "teacher_models",
    "overlong_buffer",
    "policy_loss",
    "val_kwargs",
    "reward_kwargs",
)
ROLE_PREFIXES = {
    "actor_rollout_ref.actor": "actor_config",
    "actor_rollout_ref.ref": "ref_config",
    "critic": "critic_config",
    "reward_model": "reward_config",
    "distillation": "teacher_config",
}
