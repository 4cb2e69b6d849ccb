"""gpt-oss: a window in every other layer, attention sinks, biases everywhere, and clamped experts."""

from collections.abc import Iterator
from typing import Any, ClassVar

from mindspeed_rl_port.families.experts import Experts
from mindspeed_rl_port.families.shape import Clamp, Fields, Shape, rope_fields
from mindspeed_rl_port.families.tensors import (
    COLUMNS,
    ROWS,
    WHOLE,
    LinearSizes,
    Stack,
    WeightMapping,
    WeightTable,
)
from mindspeed_rl_port.families.windows import Windows

_PUBLISHED_CLAMP = Clamp(limit=7.0, sharpness=1.702)
_ROUTER, _EXPERT = "mlp.router", "mlp.experts.local_experts.{}"
# Megatron's name -> Hugging Face's, and the cut. Gate and up stay one layer, whose rows alternate.
_TENSORS = {
    "self_attention.core_attention.sinks": ("self_attn.sinks", ROWS),
    "self_attention.linear_proj.bias": ("self_attn.o_proj.bias", WHOLE),
    f"{_ROUTER}.weight": (f"{_ROUTER}.weight", WHOLE),
    f"{_ROUTER}.bias": (f"{_ROUTER}.bias", WHOLE),
    f"{_EXPERT}.linear_fc1.weight": ("mlp.experts.{}.gate_up_proj.weight", ROWS),
    f"{_EXPERT}.linear_fc1.bias": ("mlp.experts.{}.gate_up_proj.bias", ROWS),
    f"{_EXPERT}.linear_fc2.weight": ("mlp.experts.{}.down_proj.weight", COLUMNS),
    f"{_EXPERT}.linear_fc2.bias": ("mlp.experts.{}.down_proj.bias", ROWS),  # each rank adds a part
}


class GptOss(Experts, Windows):
    model_type, model_class = "gpt_oss", "GptOssForCausalLM"
    fixed: ClassVar = {"attention_bias": True}
    qkv_bias = output_bias = has_sinks = exports_stacked = reads_mxfp4 = True
    peft_finds_experts = vllm_finds_wrapped = False
    default_window = 128
    stacks: ClassVar = {
        "gate_up_proj": Stack(("gate_up_proj.weight",), transposed=True),
        "gate_up_proj_bias": Stack(("gate_up_proj.bias",)),
        "down_proj": Stack(("down_proj.weight",), transposed=True),
        "down_proj_bias": Stack(("down_proj.bias",)),
    }

    def __init__(self, fields: Fields) -> None:
        super().__init__(fields)
        self.expert_ffn, self.renormalises = self.size("intermediate_size"), True
        limit, sharpness = _PUBLISHED_CLAMP
        self.clamp = Clamp(fields.get("swiglu_limit", limit), fields.get("swiglu_alpha", sharpness))

    def slides(self, layer: int) -> bool:
        return layer % 2 == 0

    def tiny(self, tp: int) -> dict[str, Any]:
        return Shape.tiny(self, tp)

    def tensors(self) -> WeightTable:
        return super().tensors() | {key: WeightMapping((hf,), cut) for key, (hf, cut) in _TENSORS.items()}

    def linear_sizes(self, layer: int) -> LinearSizes:
        return self.mixer_sizes(layer) | {
            "mlp.experts.{}.gate_up_proj": (2 * self.expert_ffn, self.hidden),
            "mlp.experts.{}.down_proj": (self.hidden, self.expert_ffn),
        }

    def vllm_problems(self, ranks: int) -> Iterator[str]:
        """vLLM has the published models' values in its code, and does not read these fields."""
        yield from super().vllm_problems(ranks)
        rope = rope_fields(self.fields) or {"type": "yarn"}
        if any((kind == "window") != self.slides(layer) for layer, kind in enumerate(self.kinds)):
            yield "layer_types other than a window in every even layer"
        if self.clamp != _PUBLISHED_CLAMP:
            yield "swiglu_limit and swiglu_alpha other than {} and {}".format(*_PUBLISHED_CLAMP)
        if rope.get("rope_type", rope.get("type")) != "yarn" or any(
            rope.get(name) for name in ("attention_factor", "mscale", "mscale_all_dim")
        ):
            yield "any RoPE but plain YaRN"
        if self.expert_ffn % ranks:  # however few of them an engine has
            yield f"intermediate_size={self.expert_ffn} among {ranks} ranks, which do not divide it"

    @classmethod
    def block_values(cls) -> dict[str, tuple[Any, ...]]:
        plain_router = {"moe_router_num_groups": (1,), "moe_router_topk_scaling_factor": (1,)}
        own = {"disable_bias_linear": (False,), "norm_topk_prob": (True,), "rope_scaling_type": ("yarn",)}
        only_routed = {"n_shared_experts": (0,), "first_k_dense_replace": (0, -1)}
        return super().block_values() | plain_router | own | only_routed

    @classmethod
    def fields_of_block(cls, block: Fields) -> dict[str, Any]:
        """The window and the clamp are the published ones, as is YaRN where the block says nothing."""
        rope = {
            "rope_type": "yarn",
            "rope_theta": block["rotary_base"] or 150000.0,
            "factor": block["rope_scaling_factor"] or 32.0,
            "original_max_position_embeddings": block["rope_scaling_original_max_position_embeddings"]
            or 4096,
            "beta_fast": block["beta_fast"] or 32.0,
            "beta_slow": block["beta_slow"] or 1.0,
            "truncate": False,
        }
        return Shape.fields_of_block(block) | {
            "attention_bias": True,
            "intermediate_size": block["moe_ffn_hidden_size"] or block["ffn_hidden_size"],
            "num_local_experts": block["num_experts"],
            "num_experts_per_tok": block["moe_router_topk"] or 4,
            "rope_parameters": rope,
        }
