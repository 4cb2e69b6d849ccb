"""Qwen3.5's text models: gated delta nets, with gated attention in every fourth layer."""

from collections.abc import Iterable
from typing import Any, ClassVar

from mindspeed_rl_port.families.delta import DeltaSizes
from mindspeed_rl_port.families.experts import Experts
from mindspeed_rl_port.families.shape import DELTA_KEYS, NEEDED, Fields, LayerKind, Shape
from mindspeed_rl_port.families.tensors import (
    COLUMNS,
    ROWS,
    WHOLE,
    LinearSizes,
    WeightMapping,
    WeightTable,
    mlp_tensors,
)

_LAYER_TYPES = "full_attention", "linear_attention"
_DEFAULT_SIZES = (16, 32, 128, 128, 4)  # transformers' for DELTA_KEYS, in every such family


class Hybrid(Shape):
    delta: DeltaSizes
    fixed: ClassVar = {"attention_bias": False, "attn_output_gate": True}
    qk_norm, partial_rotary, norm_offset = True, 0.25, 1.0
    norm_class, attention_class = "ZeroCentredNorm", "GatedAttention"
    always_fp32 = (".A_log", ".dt_bias", ".linear_attn.norm.weight")
    carried = ("model.visual.", "mtp.")  # the vision tower, and the multi-token-prediction layer
    by_key_head = False

    def __init__(self, fields: Fields) -> None:
        super().__init__({"head_dim": 256, **fields})
        sizes = [self.size(key) or usual for key, usual in zip(DELTA_KEYS, _DEFAULT_SIZES, strict=True)]
        self.delta = DeltaSizes._make([*sizes, self.by_key_head])

    def kind_of(self, layer: int) -> LayerKind:
        if layer < len(types := self.fields.get("layer_types") or ()):
            return "delta" if types[layer] == "linear_attention" else "full"
        return "delta" if (layer + 1) % (self.size("full_attention_interval") or 4) else "full"

    @classmethod
    def field_problems(cls, fields: Fields) -> Iterable[str]:
        for kind in sorted(set(fields.get("layer_types") or ()) - set(_LAYER_TYPES)):
            yield f"layer_types has {kind!r} (only {' and '.join(_LAYER_TYPES)} work)"
        # transformers ignores this field, and vLLM follows it.
        if (gate := fields.get("output_gate_type", "silu")) not in ("silu", "swish"):
            yield f"output_gate_type={gate!r} (only 'silu' and 'swish' work)"

    @classmethod
    def starts_at_one(cls, name: str) -> bool:
        return name.endswith(".linear_attn.norm.weight")

    def tiny(self, tp: int) -> dict[str, Any]:
        """The kinds alternate, so that two layers have both. Keys keep their published width.

        A head's first output is a multiple of query . key, and where that is near zero the gated norm
        magnifies its rounding by about 1 / (key width * sqrt(eps)). With narrow keys fp32 cannot hold 1e-4.
        """
        types = [_LAYER_TYPES[1 - layer % 2] for layer in range(self.layers)]
        heads = {"head_dim": 16, "linear_key_head_dim": 128, "linear_value_head_dim": 4}
        return super().tiny(tp) | heads | {"layer_types": types}

    def delta_inputs(self) -> dict[str, int]:
        """The modules of a delta net's input projection, with their outputs."""
        wide = {"in_proj_qkv": self.delta.conv_channels, "in_proj_z": self.delta.value_channels}
        return wide | dict.fromkeys(("in_proj_b", "in_proj_a"), self.delta.value_heads)

    def tensors(self) -> WeightTable:
        keys = self.delta.key_heads * self.delta.key_dim
        sections = (keys, keys, self.delta.value_channels)
        inputs = tuple(f"linear_attn.{module}.weight" for module in self.delta_inputs())
        delta = {
            "in_proj.weight": WeightMapping(inputs, ROWS, sections=() if self.by_key_head else sections),
            "conv_weight": WeightMapping(("linear_attn.conv1d.weight",), ROWS, sections=sections),
            "A_log": WeightMapping(("linear_attn.A_log",), ROWS),
            "dt_bias": WeightMapping(("linear_attn.dt_bias",), ROWS),
            "norm_weight": WeightMapping(("linear_attn.norm.weight",), WHOLE),
            "out_proj.weight": WeightMapping(("linear_attn.out_proj.weight",), COLUMNS),
        }
        return super().tensors() | {f"self_attention.{name}": mapping for name, mapping in delta.items()}

    def mixer_sizes(self, layer: int) -> LinearSizes:
        if self.kinds[layer] != "delta":
            return super().mixer_sizes(layer)
        sizes = {f"linear_attn.{name}": (rows, self.hidden) for name, rows in self.delta_inputs().items()}
        return sizes | {"linear_attn.out_proj": (self.hidden, self.delta.value_channels)}

    def projection_sizes(self) -> LinearSizes:
        """Each head's query is followed by the gate of its output."""
        return super().projection_sizes() | {"q_proj": (2 * self.heads * self.head_dim, self.hidden)}

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"attention_output_gate": True}

    def slots(self) -> dict[str, str]:
        return dict.fromkeys(("q_layernorm", "k_layernorm"), self.norm_class)

    def attention_weights(self, tp: int) -> tuple[int, int]:
        split, whole = super().attention_weights(tp)
        return split + self.hidden * self.heads * self.head_dim, whole

    def attention_bytes(self, tp: int, own_rows: float, value_bytes: int, norm_bytes: int) -> float:
        query, key = (heads * self.head_dim / tp for heads in (self.heads, self.kv_heads))
        # The fused projection; rotated queries and keys; the output, its gate and their product; angles.
        return (6 * query + 3 * key + 4 * self.rotary_dim) * value_bytes

    @classmethod
    def block_values(cls) -> dict[str, tuple[Any, ...]]:
        any_value = dict.fromkeys((*DELTA_KEYS, "full_attention_interval"), NEEDED)
        return super().block_values() | any_value

    @classmethod
    def fields_of_block(cls, block: Fields) -> dict[str, Any]:
        own = {key: block[key] for key in (*DELTA_KEYS, "full_attention_interval")}
        return super().fields_of_block(block) | own


class GatedSharedExpert(Experts):
    """One expert that every token passes, whose output a sigmoid of its own scales."""

    shared_experts, shared_name = 1, "mlp.shared_expert"

    @property
    def shared_ffn(self) -> int:
        return self.size("shared_expert_intermediate_size")

    def tiny(self, tp: int) -> dict[str, Any]:
        return super().tiny(tp) | {"shared_expert_intermediate_size": 8 * tp}

    def tensors(self) -> WeightTable:
        gate = {"mlp.shared_experts.gate_weight": WeightMapping(("mlp.shared_expert_gate.weight",), WHOLE)}
        return super().tensors() | gate | mlp_tensors("mlp.shared_experts", self.shared_name)

    def settings(self) -> dict[str, Any]:
        shared = {"moe_shared_expert_intermediate_size": self.shared_ffn, "moe_shared_expert_gate": True}
        return super().settings() | shared

    @classmethod
    def block_values(cls) -> dict[str, tuple[Any, ...]]:
        plain_router = {"moe_router_num_groups": (1,), "moe_router_topk_scaling_factor": (1,)}
        everywhere = {"n_shared_experts": (1,), "first_k_dense_replace": (0, -1)}
        return super().block_values() | plain_router | everywhere

    @classmethod
    def fields_of_block(cls, block: Fields) -> dict[str, Any]:
        fields = super().fields_of_block(block) | {"num_experts": block["num_experts"]}
        return fields | {"shared_expert_intermediate_size": fields["moe_intermediate_size"]}


class Qwen35(Hybrid):
    model_type, nested_in, model_class = "qwen3_5_text", "qwen3_5", "Qwen3_5ForCausalLM"

    @classmethod
    def classifier_class(cls) -> str:
        return "Qwen3_5TextForSequenceClassification"


class Qwen35Moe(GatedSharedExpert, Hybrid):
    model_type, nested_in, model_class = "qwen3_5_moe_text", "qwen3_5_moe", "Qwen3_5MoeForCausalLM"
    fixed: ClassVar = Hybrid.fixed | {"norm_topk_prob": True}
    peft_finds_experts = False

    def __init__(self, fields: Fields) -> None:
        super().__init__({**fields, "norm_topk_prob": True})  # its router has no such switch

    @classmethod
    def fields_of_block(cls, block: Fields) -> dict[str, Any]:
        return super().fields_of_block(block) | {"norm_topk_prob": block["norm_topk_prob"] is not False}
