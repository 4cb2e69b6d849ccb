"""Adapters that vLLM would refuse late, or ignore, are refused before launch."""

import pytest

from mindspeed_rl_port.config.load import config_from_dict
from mindspeed_rl_port.config.rules.validate import validate
from mindspeed_rl_port.errors import UserError
from tests.support.paths import FIXTURES

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 96}
SIZES |= {"intermediate_size": 64, "moe_intermediate_size": 16, "num_experts_per_tok": 2}
MOE = {"model_type": "qwen3_moe", "num_experts": 4, "num_key_value_heads": 2, **SIZES}
LATENT = {"model_type": "deepseek_v3", "n_routed_experts": 4, "first_k_dense_replace": 1, **SIZES}
LATENT |= {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 8}
SPREAD = {"infer_expert_parallel_size": 2}
MAPPED = SPREAD | {"expert_map_path": str(FIXTURES / "expert_map.json")}


def check(device, model, targets, rank=8, **generate):
    sections = {
        "megatron_training": {"stage": "ray_grpo", "device": device, "bf16": True},
        "actor_config": {"lora_target_modules": targets.split(), "lora_r": rank},
        "rl_config": {"n_samples_per_prompt": 2, "actor_resource": {"num_npus": 2}},
        "generate_config": {"backend": "vllm", **generate},
    }
    validate(config_from_dict(sections), {"actor": model})


@pytest.mark.parametrize(
    ("device", "model", "targets", "keys", "problem"),
    [
        ("cuda", MOE, "q_proj", {"rank": 513}, "rank 512 at most"),
        ("cuda", MOE, "q_proj", {"dtype": "float32"}, "only 16-bit"),
        ("cpu", MOE, "all-linear", {}, "kernels that a CPU lacks"),
        ("cpu", MOE, "linear_qkv", {}, "kernels that a CPU lacks"),
        ("npu", MOE, "linear_qkv", SPREAD | {"enforce_eager": False}, "no graph can hold"),
        ("cuda", MOE, "linear_fc1", {}, "only gate_proj and up_proj"),
        ("npu", MOE, "all-linear", MAPPED, "adapters by a map"),
        ("npu", LATENT, "all-linear", {}, "kv_a_proj_with_mqa, kv_b_proj, q_a_proj, q_b_proj"),
        (
            "cuda",
            LATENT,
            "all-linear",
            {},
            "of kv_b_proj.*=.down_proj,gate_proj,kv_a_proj_with_mqa,o_proj,q_a",
        ),
        ("cuda", LATENT, "linear_kv_up_proj", {}, "of kv_b_proj.*=.o_proj."),
    ],
)
def test_what_vllm_cannot_apply_is_refused_by_name(device, model, targets, keys, problem):
    with pytest.raises(UserError, match=f"(?s)has 1 problem.*{problem}"):
        check(device, model, targets, **keys)
    check(device, model, targets, **keys, backend="builtin")


@pytest.mark.parametrize(
    ("device", "model", "targets", "keys"),
    [
        (
            "cuda",
            LATENT,
            "down_proj gate_proj kv_a_proj_with_mqa o_proj q_a_proj q_b_proj up_proj",
            {"rank": 512},
        ),
        ("npu", LATENT, "linear_proj linear_fc1 linear_fc2", {}),
        ("npu", MOE, "linear_qkv", MAPPED),
        ("npu", MOE, "all-linear", {"enforce_eager": False}),
        ("cuda", MOE, "all-linear", SPREAD | {"enforce_eager": False}),
        (
            "cpu",
            {**SIZES, "model_type": "qwen3", "num_key_value_heads": 2},
            "linear_qkv",
            {"dtype": "float32"},
        ),
    ],
)
def test_the_fixes_are_accepted(device, model, targets, keys):
    check(device, model, targets, **keys)
