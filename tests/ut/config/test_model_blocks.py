import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from mindspeed_rl_port.config.load import config_from_dict
from mindspeed_rl_port.config.mindspeed.model_blocks import compare_with_block, hf_config_from_block
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.models.architecture import read_architecture

# Family and billions of parameters, as the models are published.
PUBLISHED = {
    "qwen25_7b": ("qwen2", 7.6),
    "qwen25_32b": ("qwen2", 32.8),
    "qwen3_8b": ("qwen3", 8.2),
    "qwen35_9b": ("qwen3_5_text", 9.0),
    "qwen35_35b_a3b": ("qwen3_5_moe_text", 34.7),
    "qwen3_32b": ("qwen3", 32.8),
    "qwen3_30b_a3b": ("qwen3_moe", 30.5),
    "qwen3_235b_a22b": ("qwen3_moe", 235.1),
    "deepseekv3_671b": ("deepseek_v3", 671.0),
    "glm45_air": ("glm4_moe", 106.9),
    "glm47_flash": ("glm4_moe_lite", 29.9),
    "kimi_k2_1t": ("deepseek_v3", 1026.4),
}


def role(model=None, **keys):
    return config_from_dict({"actor_config": {"model": model, **keys}}).actor


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_shipped_block_is_the_published_model(name):
    hf_config = read_architecture(hf_config_from_block(role(name)), name)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(hf_config)
    assert (hf_config.model_type, round(model.num_parameters() / 1e9, 1)) == PUBLISHED[name]
    assert compare_with_block(role(name), hf_config.to_dict()) == []


def test_no_block():
    assert hf_config_from_block(role(num_layers=4)) is None
    assert compare_with_block(role(), hf_config_from_block(role("deepseekv3_671b"))) == []


def test_llama3_scaling():
    scaling = {
        "rope_scaling_type": "llama3",
        "rope_scaling_factor": 8,
        "original_max_position_embeddings": 16,
    }
    llama = role("qwen25_7b", add_qkv_bias=False, low_freq_factor=1, high_freq_factor=4, **scaling)
    hf_config = AutoConfig.for_model(**hf_config_from_block(llama))
    assert hf_config.model_type == "llama"
    assert hf_config.rope_parameters == {
        "rope_type": "llama3",
        "rope_theta": 1e6,
        "factor": 8,
        "original_max_position_embeddings": 16,
        "low_freq_factor": 1,
        "high_freq_factor": 4,
    }


@pytest.mark.parametrize(
    ("model", "keys", "named"),
    [
        ("qwen3_8b", {"normalization": "LayerNorm"}, "normalization=LayerNorm"),
        ("qwen3_8b", {"add_qkv_bias": True}, "add_qkv_bias=true"),
        ("qwen3_8b", {"rope_scaling_type": "longrope"}, "rope_scaling_type=longrope"),
        ("qwen3_8b", {"rope_scaling_type": "yarn"}, "needs rope_scaling_factor"),
        ("qwen3_8b", {"padded_vocab_size": None}, "needs padded_vocab_size"),
        ("qwen3_8b", {"spec": ["specs.gemma_spec", "layer_spec"]}, "gemma_spec"),
        ("qwen3_8b", {"linear_num_key_heads": 16}, "linear_num_key_heads=16"),
        ("qwen35_9b", {"full_attention_interval": None}, "needs full_attention_interval"),
        ("qwen3_30b_a3b", {"n_shared_experts": 1}, "n_shared_experts=1"),
        ("deepseekv3_671b", {"moe_router_score_function": "softmax"}, "moe_router_score_function=softmax"),
    ],
)
def test_what_no_family_expresses_is_refused(model, keys, named):
    with pytest.raises(UserError, match=named):
        hf_config_from_block(role(model, **keys))


@pytest.mark.parametrize(
    ("model", "keys"),
    [
        ("qwen3_8b", {"num_layers": 35}),
        ("qwen3_8b", {"ffn_hidden_size": 8192}),
        ("qwen3_8b", {"num_query_groups": 4}),
        ("qwen3_8b", {"num_experts": 8}),
        ("qwen35_9b", {"linear_num_value_heads": 48}),
        ("qwen35_9b", {"full_attention_interval": 2}),
        ("qwen3_30b_a3b", {"moe_ffn_hidden_size": 64}),
        ("deepseekv3_671b", {"first_k_dense_replace": 1}),
        ("deepseekv3_671b", {"v_head_dim": 64}),
    ],
)
def test_another_built_shape_is_an_error(model, keys):
    with pytest.raises(UserError, match=next(iter(keys))):
        compare_with_block(role(model, **keys), hf_config_from_block(role(model)))


def test_other_differences_are_warnings():
    published = hf_config_from_block(role("qwen3_30b_a3b"))
    published["rope_theta"] = published.pop("rope_parameters")["rope_theta"]  # as transformers 4 wrote it
    padded = role("qwen3_30b_a3b", num_layers=50, noop_layers="0,49", padded_vocab_size=152064)
    assert compare_with_block(padded, published) == []
    assert hf_config_from_block(padded)["num_hidden_layers"] == 48
    changed = {"ffn_hidden_size": 8192, "norm_epsilon": 1e-5, "rotary_base": 1e4}
    warnings = compare_with_block(role("qwen3_30b_a3b", **changed), published)
    assert [warning.partition("=")[0] for warning in warnings] == list(changed)
