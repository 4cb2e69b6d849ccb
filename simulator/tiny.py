"""Tiny models, and configs that put them under a layout. Tests and benchmarks share these."""

import atexit
import functools
import json
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

from transformers import AutoModelForCausalLM

from mindspeed_rl_port.cluster.launch import ForkedCluster
from mindspeed_rl_port.config.load import config_from_dict
from mindspeed_rl_port.config.rules.validate import validate
from mindspeed_rl_port.engine.role import start_roles
from mindspeed_rl_port.verify.probe import ProbeWorker
from mindspeed_rl_port.verify.shrink import save_random_model
from mindspeed_rl_port.weights.opening import describe, open_source
from simulator.tiny_tokenizer import save_tiny_tokenizer

TIMEOUT_S = 120
VOCAB = 101  # prime, so no TP size divides it
BASE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": VOCAB,
    "max_position_embeddings": 32768,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "tie_word_embeddings": False,
}
_WINDOWS = [2, 3, 5, 9, 20, 100]  # from less than a ring piece to more than a sample
_LATE_WINDOWS = {
    "use_sliding_window": [False, True],
    "sliding_window": _WINDOWS,
    "max_window_layers": [0, 1, 2],
}
_HYBRID = {
    "head_dim": 16,
    "full_attention_interval": 2,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 128,  # as published. `Hybrid.tiny` says why
    "linear_value_head_dim": 4,
}
_HYBRID_VARIANTS = {
    "full_attention_interval": [2, 2, 3, 4],
    "linear_num_value_heads": [4, 8, 12],
    "linear_conv_kernel_dim": [2, 4, 4],
}
_GATED_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 12,
    "shared_expert_intermediate_size": 24,
    "norm_topk_prob": True,
}
# One entry for each family: what its tiny config.json has beyond BASE. `variants` lists other values of
# some fields, which `make random-layouts` draws from.
FAMILIES = {
    "llama": {},
    "qwen2": {"variants": _LATE_WINDOWS},
    "qwen3": {"head_dim": 16, "variants": _LATE_WINDOWS},
    "mistral": {"sliding_window": 3, "variants": {"sliding_window": [None, *_WINDOWS]}},
    "gpt_oss": {
        "head_dim": 8,
        "intermediate_size": 24,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "sliding_window": 4,
        "swiglu_limit": 1.2,  # which random weights reach
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 100.0,
            "factor": 4.0,
            "original_max_position_embeddings": 16,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "truncate": False,
        },
        "variants": {"sliding_window": _WINDOWS, "swiglu_limit": [1.2, 7.0], "swiglu_alpha": [1.0, 1.702]},
    },
    "qwen3_moe": {
        "head_dim": 8,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 24,
        "norm_topk_prob": True,
        "variants": {"norm_topk_prob": [False, True], "mlp_only_layers": [[], [], [0], [1, 2]]},
    },
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "q_lora_rank": 12,
        "kv_lora_rank": 10,
        "qk_nope_head_dim": 8,
        "qk_rope_head_dim": 4,
        "v_head_dim": 6,
        "n_routed_experts": 8,
        "n_group": 2,
        "topk_group": 1,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 12,
        "first_k_dense_replace": 1,
        "rms_norm_eps": 1e-3,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 100.0,
            "factor": 4.0,
            "original_max_position_embeddings": 16,
            "mscale": 0.8,
            "mscale_all_dim": 1.1,
        },
        "variants": {
            "norm_topk_prob": [False, True, True],
            "q_lora_rank": [None, 7, 12],
            "first_k_dense_replace": [0, 1, 2],
            "n_shared_experts": [1, 2],
        },
    },
    "glm4_moe": {
        "head_dim": 12,
        "attention_bias": True,
        "use_qk_norm": True,
        "n_routed_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 12,
        "routed_scaling_factor": 2.5,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 100.0,
            "factor": 4.0,
            "original_max_position_embeddings": 16,
        },
        "variants": {
            "attention_bias": [False, True],
            "use_qk_norm": [False, True],
            "first_k_dense_replace": [0, 1, 3],
        },
    },
    "glm4_moe_lite": {
        "num_key_value_heads": 4,
        "q_lora_rank": 12,
        "kv_lora_rank": 10,
        "qk_nope_head_dim": 6,
        "qk_rope_head_dim": 4,
        "v_head_dim": 10,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 12,
        "variants": {"q_lora_rank": [None, 12], "first_k_dense_replace": [0, 1, 2], "v_head_dim": [10, 14]},
    },
    "kimi_k2": {
        "num_key_value_heads": 4,
        "q_lora_rank": 12,
        "kv_lora_rank": 10,
        "qk_nope_head_dim": 8,
        "qk_rope_head_dim": 4,
        "v_head_dim": 8,
        "n_routed_experts": 12,
        "n_group": 1,
        "topk_group": 1,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 12,
        "first_k_dense_replace": 1,
        "routed_scaling_factor": 2.827,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 100.0,
            "factor": 32.0,
            "original_max_position_embeddings": 16,
            "beta_fast": 1.0,
            "beta_slow": 1.0,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
    },
    "qwen3_5_text": _HYBRID | {"variants": _HYBRID_VARIANTS},
    "qwen3_5_moe_text": _HYBRID | _GATED_EXPERTS | {"variants": _HYBRID_VARIANTS},
    "qwen3_next": _HYBRID
    | _GATED_EXPERTS
    | {
        "variants": _HYBRID_VARIANTS | {"norm_topk_prob": [False, True], "mlp_only_layers": [[], [0], [1, 2]]}
    },
}
CP_ALGORITHMS = {"ring": "megatron_cp_algo", "ulysses": "ulysses_cp_algo", "hybrid": "hybrid_cp_algo"}


@functools.cache
def _root():
    folder = tempfile.mkdtemp(prefix="msrl-tests-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def tiny_fields(family, **changes):
    own = {name: value for name, value in FAMILIES[family].items() if name != "variants"}
    return {"model_type": family, **BASE, **own, **changes}


def model_folder(family="qwen2", seed=0, kind=AutoModelForCausalLM, **changes):
    """A shared folder with a tiny model and its tokenizer. Copy it before you change it."""
    return _saved(json.dumps(tiny_fields(family, **changes)), seed, kind)


@functools.cache
def _saved(fields, seed, kind):
    folder = Path(tempfile.mkdtemp(dir=_root()))
    save_random_model(json.loads(fields), folder, seed, kind)
    save_tiny_tokenizer(folder)
    return folder


def layout(dp=1, tp=1, sp=False, pp=1, cp=1, algo="ring", ep=1, **others):
    """A role's keys from short names, and its rank count."""
    keys = {
        "tensor_model_parallel_size": tp,
        "sequence_parallel": sp,
        "pipeline_model_parallel_size": pp,
        "context_parallel_size": cp,
        "context_parallel_algo": CP_ALGORITHMS[algo],
        "expert_model_parallel_size": ep,
    }
    if algo == "hybrid":
        keys["ulysses_degree_in_cp"] = 2
    return keys | others, dp * tp * pp * cp


def make_config(folder, stage="ray_grpo", run=None, rl=None, sampling=None, sections=None, **short):
    keys, ranks = layout(**short)
    on_policy = stage.startswith("ray_")
    defaults = {"n_samples_per_prompt": 2, "max_prompt_length": 64} if on_policy else {}
    return config_from_dict(
        {
            "megatron_training": {
                "stage": stage,
                "load": str(folder),
                "bf16": False,
                "device": "cpu",
                **(run or {}),
            },
            "actor_config": keys,
            "rl_config": {**defaults, "actor_resource": {"num_npus": ranks}, **(rl or {})},
            "generate_config": {
                "sampling_config": {"max_tokens": 16, "temperature": 0.7, **(sampling or {})}
            },
            **(sections or {}),
        }
    )


def actor_source(config):
    """Raises a UserError where the rules refuse the config."""
    fields, _ = describe("actor", config.actor)
    validate(config, {"actor": fields}, require_inputs=False)
    return open_source("actor", config.actor, fields, config.run)


class Probe(ProbeWorker):
    """The fork server imports its first worker's module, so ranks get this one's imports for free."""


@contextmanager
def running_actor(config, worker=Probe):
    with ForkedCluster(TIMEOUT_S) as cluster:
        yield start_roles(config, {"actor": actor_source(config)}, cluster, worker)["actor"]
