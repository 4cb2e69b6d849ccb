"""Configs and checks that the cases on a bare machine share with those that need more."""

import pytest

from mindspeed_rl_port.devices.select import PLATFORMS
from mindspeed_rl_port.loops.launch import train
from mindspeed_rl_port.verify.batches import LADDER
from mindspeed_rl_port.verify.compare import compare, ragged_batch
from mindspeed_rl_port.verify.forest import ladder_batch
from tests.support.device_cases import ASCEND_FUSIONS, LAYOUTS
from tests.support.recorded_run import Recording, run_config
from tests.support.tiny import GROUPS, VOCAB, actor_source, make_config, model_folder

CUDA = pytest.param(("cuda", {"transformer_impl": "local"}), marks=pytest.mark.gpu, id="cuda")
NPU = pytest.param(("npu", {}), marks=pytest.mark.npu, id="npu")
FUSED_NPU = pytest.param(("npu", ASCEND_FUSIONS), marks=pytest.mark.npu, id="npu with fusions")
OFFLOAD = {f"offload_train_{part}": True for part in ("param", "grad", "optimizer")}
SWAP = {"swap_optimizer": True, "swap_attention": True}
# Those of `msrl doctor`, which runs first and leaves flash-linear-attention's kernels tuned for them.
_DELTA_HEADS = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
# Vendors' kernels want sizes that the smallest test models lack.
_SIZES = {
    "qwen3_moe": {"head_dim": 32, "moe_intermediate_size": 64},
    "qwen3_5_moe_text": {
        "head_dim": 256,
        **_DELTA_HEADS,
        **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 64),
    },
    "qwen3_5_text": {"head_dim": 64, **_DELTA_HEADS},
    "gpt_oss": {"head_dim": 64, "intermediate_size": 64, "swiglu_limit": 7.0},  # vLLM takes no other limit
    "glm4_moe": {"head_dim": 64, "moe_intermediate_size": 64},
    "glm4_moe_lite": {  # GLM-4.7-Flash's heads
        "qk_nope_head_dim": 192,
        "qk_rope_head_dim": 64,
        "v_head_dim": 256,
        **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "moe_intermediate_size"), 64),
    },
    "deepseek_v3": {
        "q_lora_rank": 64,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 32,
        "v_head_dim": 32,
        "moe_intermediate_size": 64,
    },
}
# Rounding flips near-tied routes between the sampler and the trainer, unless every expert is chosen.
_SAMPLED = {"qwen3": {"head_dim": 64}, "qwen3_moe": {"head_dim": 64, "num_experts_per_tok": 4}}
_SAMPLED["qwen3_5_moe_text"] = _SAMPLED["gpt_oss"] = {"num_experts_per_tok": 4}
_SAMPLED["deepseek_v3"] = {  # vLLM's kernels take only R1's heads
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rms_norm_eps": 1e-6,
    "n_routed_experts": 4,
    "num_experts_per_tok": 4,
    "n_group": 1,
    "topk_group": 1,
}
# Segments and parents that are shorter than a delta net's convolution, and lengths around its chunk.
DELTA_BATCH = ragged_batch([(1, [1]), (50, [11]), (50, [12]), (100, [16])], VOCAB) + ladder_batch(
    VOCAB, 4, LADDER
)


def need(kind):
    if reason := PLATFORMS[kind].why_absent():
        pytest.skip(f"needs a {kind} device, but {reason}")


class Setup:
    """A kind of device and its kernel keys. Configs are in bf16, unless `run` says otherwise."""

    def __init__(self, kind, keys):
        need(kind)
        self.kind, self.keys = kind, keys

    def config(self, family, run=None, **layout):
        return make_config(_model(family), run=self._run(run), **layout, **self.keys)

    def run_config(self, folder, family, run, generate=None, **others):
        sections = {"generate_config": {"backend": "builtin", "sampling_config": {"max_tokens": 8}}}
        sections["generate_config"] |= generate or {}
        model = _model(family, **_SAMPLED[family])
        return run_config(
            folder, "ray_grpo", model=model, run=self._run(run), sections=sections, **others, **self.keys
        )

    def layout_config(self, name, bf16):
        family, layout = LAYOUTS[name]
        return self.config(family, {"bf16": bf16}, **layout)

    def delta_config(self, bf16, **layout):
        """For DELTA_BATCH, which it takes in one micro-batch."""
        rl = {"max_prompt_length": 200, "use_dynamic_bsz": True, "max_packing_token_size": 4000}
        builtin = {"generate_config": {"backend": "builtin", "sampling_config": {"max_tokens": 16}}}
        return self.config("qwen3_5_text", {"bf16": bf16}, rl=rl, sections=builtin, **layout)

    def _run(self, run):
        return {"device": self.kind, "bf16": True, **(run or {})}


def _model(family, **changes):
    return model_folder(
        family, **{"hidden_size": 128, "intermediate_size": 256} | _SIZES.get(family, {}) | changes
    )


def assert_matches_transformers(config, cluster, record_property, *worker, samples=None):
    with cluster:
        checks = compare(
            config, actor_source(config), samples or ragged_batch(GROUPS, VOCAB), cluster, *worker
        )
    worst = max(checks, key=lambda check: check.error / check.tolerance)
    record_property("nearest its tolerance", f"{worst.error:.1e} of {worst.tolerance:.1e}, in {worst.name}")
    failed = [str(check) for check in checks if not check.passed]
    assert not failed, "\n".join(failed)


def trained(config, cluster, folder):
    """Each iteration's metrics."""
    with cluster:
        train(config, cluster)
    return list(Recording(folder).metrics.values())
