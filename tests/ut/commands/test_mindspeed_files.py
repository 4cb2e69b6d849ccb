"""`msrl check` accepts each of MindSpeed-RL's training configs, rebuilt from its sizes and switches."""

import json

import pytest
import yaml

from mindspeed_rl_port.commands.main import main
from mindspeed_rl_port.config.expert_map import ExpertMap
from tests.support.paths import ROOT

# name: model, devices, (TP, PP, CP, EP), (prompts, samples, mini, micro), (prompt, response), vLLM's (TP, EP)
SIZES = {
    "grpo_qwen25_7b_A3": ("qwen25_7b", 16, (2, 2, 1, 1), (32, 8, 32, 4), (2048, 2048), (1, 1)),
    "grpo_qwen25_32b_A2": ("qwen25_32b", 16, (4, 4, 1, 1), (64, 16, 64, 2), (1024, 1024), (2, 1)),
    "grpo_qwen25_32b_A3": ("qwen25_32b", 16, (4, 4, 1, 1), (64, 16, 64, 2), (1024, 2048), (2, 1)),
    "grpo_lora_qwen25_32b_A2": ("qwen25_32b", 16, (4, 4, 1, 1), (32, 8, 32, 1), (2048, 2048), (4, 1)),
    "grpo_qwen3_8b_A3": ("qwen3_8b", 16, (2, 2, 1, 1), (32, 8, 32, 1), (2048, 8192), (1, 1)),
    "grpo_235b_A2": ("qwen3_235b_a22b", 128, (2, 16, 1, 4), (256, 8, 256, 1), (8192, 8192), (4, 8)),
    "grpo_671b_A2": ("deepseekv3_671b", 256, (4, 8, 1, 8), (384, 16, 384, 1), (8196, 2048), (4, 16)),
    "grpo_671b_A3": ("deepseekv3_671b", 256, (4, 8, 1, 8), (512, 16, 512, 1), (1024, 2048), (4, 64)),
    "grpo_671b_A3_eplb": ("deepseekv3_671b", 256, (4, 8, 1, 8), (128, 16, 128, 1), (1024, 512), (4, 64)),
    "dapo_qwen25_32b_A3": ("qwen25_32b", 16, (8, 1, 1, 1), (32, 8, 32, 1), (2048, 2048), (8, 1)),
    "dapo_qwen25_32b_A2_20k": ("qwen25_32b", 64, (8, 2, 2, 1), (256, 16, 32, 1), (2048, 20480), (4, 1)),
    "dapo_qwen25_32b_A3_32k": ("qwen25_32b", 64, (8, 2, 2, 1), (256, 16, 32, 1), (2048, 30720), (4, 1)),
    "dapo_qwen3_32b_A3": ("qwen3_32b", 16, (8, 2, 1, 1), (32, 8, 32, 1), (2048, 2048), (8, 1)),
    "dapo_qwen3_30b_a3b_A3": ("qwen3_30b_a3b", 16, (4, 1, 1, 2), (32, 8, 32, 1), (2048, 2048), (1, 8)),
    "dapo_qwen25_7b_A2_multi_turn": ("qwen25_7b", 8, (4, 1, 1, 1), (32, 8, 32, 1), (2048, 2048), (1, 1)),
    "ppo_qwen25_32b_A3": ("qwen25_32b", 32, (8, 1, 1, 1), (128, 8, 128, 1), (2048, 2048), (8, 1)),
    **{  # its three test presets. Their batches and lengths are assumed
        f"{algorithm}_7b_test": ("qwen25_7b", 8, (4, 1, 1, 1), (32, 8, 32, 1), (2048, 2048), (4, 1))
        for algorithm in ("grpo", "dapo", "ppo")
    },
}
PACKED = {"rl_config": {"use_remove_padding": True}}
SPREAD = {"megatron_training": {"moe_tp_extend_ep": True}}
LARGE = {
    "megatron_training": {"swap_optimizer": True},
    "actor_config": {"recompute_granularity": "full", "recompute_method": "block", "recompute_num_layers": 4},
}
R1 = [PACKED, SPREAD, LARGE, {"actor_config": {"num_layer_list": "7,7,8,8,8,8,8,7"}}]
RING = {
    "actor_config": {"context_parallel_algo": "megatron_cp_algo"},
    "rl_config": {"use_dp_batch_balance": True, "overlong_buffer_enable": True, "overlong_buffer": 4096},
}
FILTER = {"rl_config": {"filter_groups_enable": True, "overlong_buffer_enable": True, "overlong_buffer": 512}}
LORA = {
    "megatron_training": {
        "lora_target_modules": ["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"],
        "lora_r": 128,
        "lora_alpha": 128,
        "lora_fusion": True,
        "lora_ckpt_filter": True,
    },
    "rl_config": {"share_backbone": True},
}
TOOL = {
    "rl_config": {
        "tool_config_path": str(ROOT / "configs/tools/retool_config.yaml"),
        "multi_turn_enable": True,
        "async_engine": True,
        "verifier_function": ["retool_reward"],
        "max_tool_calls": 1,
        "max_parallel_calls": 1,
        "max_total_response_length": 2048,
    }
}
BY_ALGORITHM = {
    "grpo": {"rl_config": {"adv_estimator": "group_norm", "init_kl_coef": 0.001}},
    "dapo": {"rl_config": {"clip_higher_enable": True, "clip_ratio_low": 0.2, "clip_ratio_high": 0.28}},
    "ppo": {"rl_config": {"adv_estimator": "gae", "lam": 1}, "critic_config": {"lr": 5e-6}},
}


def dynamic(tokens):
    return {"rl_config": {"use_dynamic_bsz": True, "max_packing_token_size": tokens}}


SWITCHES = {
    "grpo_qwen25_7b_A3": [{"rl_config": {"verifier_function": ["math_17k_acc"]}}],
    "grpo_qwen25_32b_A2": [PACKED, {"rl_config": {"verifier_function": ["math_verify_reward"]}}],
    "grpo_qwen25_32b_A3": [PACKED, {"actor_config": {"num_layer_list": "16,17,16,15"}}],
    "grpo_lora_qwen25_32b_A2": [PACKED, LORA],
    "grpo_qwen3_8b_A3": [{"actor_config": {"finetune": False}}],
    "grpo_235b_A2": [PACKED, SPREAD, LARGE, {"actor_config": {"num_layers": 96, "noop_layers": "5,95"}}],
    "grpo_671b_A2": [*R1, dynamic(10240), {"generate_config": {"max_model_len": 10240}}],
    "grpo_671b_A3": R1,
    "grpo_671b_A3_eplb": [*R1, dynamic(2048), {"generate_config": {"expert_map_path": "map.json"}}],
    "dapo_qwen25_32b_A3": [FILTER],
    "dapo_qwen25_32b_A2_20k": [PACKED, RING, dynamic(22528)],
    "dapo_qwen25_32b_A3_32k": [PACKED, RING, dynamic(32768)],
    "dapo_qwen3_32b_A3": [FILTER],
    "dapo_qwen3_30b_a3b_A3": [FILTER, SPREAD],
    "dapo_qwen25_7b_A2_multi_turn": [TOOL],
}


def role(tp, pp, cp, ep, micro):
    return {
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
        "context_parallel_size": cp,
        "expert_model_parallel_size": ep,
        "micro_batch_size": micro,
        "lr": 1e-6,
        "lr_decay_style": "constant",
        "load": "./ckpt",
        "save": "./ckpt",
    }


def training(stage, model, prompts, length):
    return {
        "stage": stage,
        "model": model,
        "global_batch_size": prompts,
        "seq_length": length,
        "tokenizer_name_or_path": "./tokenizer",
        "data_path": "./data",
        **dict.fromkeys(("sequence_parallel", "use_distributed_optimizer", "use_flash_attn"), True),
    }


def check(folder, sections):
    (folder / "theirs.yaml").write_text(yaml.safe_dump(sections))
    return main(["check", "--config-dir", str(folder), "--config-name", "theirs"])


@pytest.mark.parametrize("name", SIZES)
def test_an_on_policy_config_passes(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    layer = [[*range(4 * rank, 4 * rank + 4), (4 * rank + 4) % 256] for rank in range(64)]
    (tmp_path / "map.json").write_text(json.dumps(ExpertMap([layer] * 58).for_mindspeed_rl()))
    model, devices, layout, (prompts, samples, mini, micro), (prompt, response), (tp, ep) = SIZES[name]
    algorithm = name.partition("_")[0]
    sections = {
        "megatron_training": training(f"ray_{algorithm}", model, prompts, prompt),
        "actor_config": role(*layout, micro),
        "rl_config": {
            "n_samples_per_prompt": samples,
            "mini_batch_size": mini,
            "max_prompt_length": prompt,
            "use_integrated_worker": True,
            "actor_resource": {"num_npus": devices},
            "rule_reward": True,
            "verifier_function": ["base_acc"],
        },
        "generate_config": {
            "infer_tensor_parallel_size": tp,
            "infer_expert_parallel_size": ep,
            "max_model_len": prompt + response,
            "sampling_config": {"max_tokens": response},
        },
    } | ({"critic_config": role(*layout, micro)} if algorithm == "ppo" else {})
    for switches in (BY_ALGORITHM[algorithm], *SWITCHES.get(name, ())):
        for section, keys in switches.items():
            sections[section] |= keys
    assert check(tmp_path, sections) == 0


def test_the_dpo_config_passes(tmp_path):
    sections = {"megatron_training": training("dpo", "qwen3_30b_a3b", 64, 4096) | role(2, 8, 1, 1, 1)}
    assert check(tmp_path, sections) == 0
