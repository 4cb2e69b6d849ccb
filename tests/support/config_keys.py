"""Configs that differ in one key."""

from mindspeed_rl_port.config.load import config_from_dict

VALUES = (True, False, 3, 5, 0.25, "other")
CHOICES = {
    "attention_mask_type": "general",
    "backend": "vllm",
    "chat_template_kwargs": {"enable_thinking": False},
    "context_parallel_algo": "megatron_cp_algo",
    "device": "cpu",
    "dpo_loss_type": "ipo",
    "dtype": "float16",
    "integrated.profile_export_type": "db",
    "integrated.profile_level": "level1",
    "integrated.stage": "actor_update",
    "kl_ctrl_type": "adaptive",
    "kl_penalty": "abs",
    "lr_decay_style": "cosine",
    "map_keys": {"prompt": "problem"},
    "model": "qwen3_8b",
    "moe_router_score_function": "softmax",
    "prompt_type": "qwen",
    "recompute_granularity": "full",
    "recompute_method": "block",
    "resume": "never",
    "stage": "dpo",
    "swanlab_mode": "local",
    "tool_parser_format": "hermes",
    "tool_response_truncate_side": "left",
    "transformer_impl": "local",
}


def resolved(section, key=None, value=None, **more_sections):
    sections = {
        "megatron_training": {"stage": "ray_ppo", "tensor_model_parallel_size": 2},
        "rl_config": {"use_kl_in_reward": True},
        "profiler_config": {"integrated.profile": True},
        **more_sections,
    }
    sections["rl_config"] |= {"multi_turn_enable": True}  # without it, the keys on agents are set aside
    stated = {key: value} if key else {}
    if section == "model":
        sections["megatron_training"]["model"], stated = "mine", {"mine": stated}
    sections[section] = sections.get(section, {}) | stated
    return config_from_dict(sections)


def values_to_try(key):
    return [CHOICES[key]] if key in CHOICES else VALUES
