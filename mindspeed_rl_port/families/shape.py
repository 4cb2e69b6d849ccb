"""What follows from a config.json, for a model with grouped-query attention and a dense MLP."""

from collections.abc import Iterable, Mapping
from math import ceil, sqrt
from typing import Any, ClassVar, Literal, NamedTuple

from mindspeed_rl_port.families.delta import DeltaSizes
from mindspeed_rl_port.families.tensors import (
    LAYER,
    QK_NORMS,
    STACKS,
    LinearSizes,
    Stack,
    WeightTable,
    mlp_sizes,
    qkv_tensors,
)

Fields = Mapping[str, Any]  # a config.json, or a model block
LayerKind = Literal[
    "full", "window", "delta"
]  # attention to all earlier tokens, to the last few, or a delta net
DELTA_KEYS = (  # in a config.json and in a model block, in the order of DeltaSizes
    *("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"),
    "linear_conv_kernel_dim",
)
NEEDED = ()  # among `block_values`: any value will do, but the key must be set


def rope_fields(fields: Fields) -> Fields:
    """Under their older name, or their newer one."""
    return fields.get("rope_scaling") or fields.get("rope_parameters") or {}


class Clamp(NamedTuple):
    """An expert gives gate * sigmoid(sharpness * gate) * (up + 1), with gate and up cut off at the limit."""

    limit: float
    sharpness: float


class Shape:
    """A family is a subclass that overrides what differs. The size of a part that a model lacks is 0."""

    model_type: str
    model_class: str  # in transformers
    fixed: ClassVar[Fields] = {}  # config.json fields that work with one value only
    qk_norm = qkv_bias = False
    # The default partial_rotary_factor of a family whose RoPE may turn only the first channels of a head.
    partial_rotary: float | None = None
    needs_sequence_parallel = False  # to be exact under TP
    always_fp32: tuple[str, ...] = ()  # the endings of such tensors' names
    stacks: ClassVar[Mapping[str, Stack]] = STACKS  # how transformers holds a layer's experts
    exports_stacked = False  # or each expert apart
    peft_finds_experts = True  # from an adapter's `target_modules` alone
    nested_in = ""  # the model_type of a config.json that has this one as its text_config
    # The starts of the names of tensors that go to the export untouched. A family with any is exported in
    # the very form of its input.
    carried: tuple[str, ...] = ()
    vllm_finds_wrapped = True  # its loader finds a layer's weights once LoRA has wrapped that layer
    reads_mxfp4 = False  # for its experts' weights
    delta: DeltaSizes | None = None
    window: int | None = None  # the tokens that one sees in a layer of that kind, itself included
    has_sinks = output_bias = False  # in attention
    clamp: Clamp | None = None  # such experts, and their router, also have biases
    norm_class, attention_class = "RMSNorm", ""  # in models/layers.py. Without one, Megatron's attention
    norm_offset = 0.0  # a norm scales by its weight plus this
    shared_name = "mlp.shared_experts"
    config_class = "TransformerConfig"  # in Megatron
    spec_options: ClassVar[Fields] = {}  # for Megatron's layer spec
    experts = expert_ffn = shared_experts = top_k = router_groups = top_groups = 0
    score_function, renormalises = "softmax", False  # a sigmoid router also has a selection bias

    def __init__(self, fields: Fields) -> None:
        self.fields, self.tied = fields, bool(fields.get("tie_word_embeddings"))
        self.layers, self.vocabulary = self.size("num_hidden_layers"), self.size("vocab_size")
        self.hidden, self.heads = self.size("hidden_size"), self.size("num_attention_heads")
        self.kv_heads = self.size("num_key_value_heads") or self.heads
        self.head_dim = self.size("head_dim") or self.hidden // (self.heads or 1)
        self.rotary_dim = int(self.head_dim * self._rotary_share())
        self.saved_blocks = 3 * self.kv_heads  # a checkpoint stores queries, keys and values by KV head
        self.is_dense = tuple(not self.has_experts(layer) for layer in range(self.layers))
        self.kinds = tuple(map(self.kind_of, range(self.layers)))
        self.forms = tuple(zip(self.kinds, self.is_dense, strict=True))  # layers of one form are alike
        self.dense_layers = sum(self.is_dense)
        self.dense_ffn = self.size("intermediate_size") if self.dense_layers else 0

    def size(self, *names: str) -> int:
        return next((int(self.fields[name]) for name in names if self.fields.get(name)), 0)

    def _rotary_share(self) -> float:
        if self.partial_rotary is None:
            return 1.0
        given = {**self.fields, **rope_fields(self.fields)}
        return float(given.get("partial_rotary_factor") or self.partial_rotary)

    @property
    def stated_ffn(self) -> int:
        """That of a dense layer, even if there is none. Qwen3.5's config.json then has only an expert's."""
        return self.size("intermediate_size") or self.expert_ffn

    @property
    def shared_ffn(self) -> int:
        """Of all shared experts, which run as one MLP."""
        return self.shared_experts * self.expert_ffn

    @classmethod
    def classifier_class(cls) -> str:
        return cls.model_class.replace("CausalLM", "SequenceClassification")

    @classmethod
    def field_problems(cls, fields: Fields) -> Iterable[str]:
        """What we would get wrong in a config.json, beyond `fixed`."""
        return ()

    def is_wrong_in_cpu_vllm(self) -> bool:
        return False

    def vllm_problems(self, ranks: int) -> Iterable[str]:
        """What vLLM would get wrong, or refuse only once it starts, in a process group of so many ranks."""
        return ()

    @classmethod
    def for_transformers(cls, fields: Fields) -> dict[str, Any]:
        """A published config.json, as transformers must be given it."""
        return dict(fields)

    def has_experts(self, layer: int) -> bool:
        return bool(self.experts)

    def kind_of(self, layer: int) -> LayerKind:
        return "full"

    @classmethod
    def starts_at_one(cls, name: str) -> bool:
        """Whether this published vector is a scale, where others are added to something."""
        return "norm" in name

    def tiny(self, tp: int) -> dict[str, Any]:
        """The fields that `verify --tiny` shrinks."""
        return {"intermediate_size": 16 * tp, "head_dim": 8}

    def tensors(self) -> WeightTable:
        biases = qkv_tensors("bias") if self.qkv_bias else {}
        return LAYER | qkv_tensors("weight") | biases | (QK_NORMS if self.qk_norm else {})

    def linear_sizes(self, layer: int) -> LinearSizes:
        """The linear layers that can take a LoRA adapter."""
        sizes = self.mixer_sizes(layer)
        if not self.has_experts(layer):
            return sizes | mlp_sizes("mlp", self.hidden, self.dense_ffn)
        shared = mlp_sizes(self.shared_name, self.hidden, self.shared_ffn)
        return sizes | mlp_sizes("mlp.experts.{}", self.hidden, self.expert_ffn) | shared

    def mixer_sizes(self, layer: int) -> LinearSizes:
        """Those of the layer's attention or delta net."""
        return {f"self_attn.{name}": size for name, size in self.projection_sizes().items()}

    def projection_sizes(self) -> LinearSizes:
        """Those of attention."""
        query, key = ((heads * self.head_dim, self.hidden) for heads in (self.heads, self.kv_heads))
        return {"q_proj": query, "k_proj": key, "v_proj": key, "o_proj": query[::-1]}

    def foreign_tensors(self) -> WeightTable:
        """What other trainers' per-rank checkpoints may hold instead."""
        return {}

    def attention_sizes(self) -> dict[str, Any]:
        """Under the names that Megatron and a model block share."""
        sizes = {"num_query_groups": self.kv_heads, "kv_channels": self.head_dim}
        return {"multi_latent_attention": False, **sizes}

    def settings(self) -> dict[str, Any]:
        """Arguments of `config_class`."""
        return self.attention_sizes() | {"qk_layernorm": self.qk_norm, "add_qkv_bias": self.qkv_bias}

    def slots(self) -> dict[str, str]:
        """The class of models/layers.py that goes into each slot of Megatron's attention."""
        return {"q_layernorm": "RMSNorm", "k_layernorm": "RMSNorm"} if self.qk_norm else {}

    def adapt(self, attention: Any, rotary: Any) -> None:
        """Called on each layer's attention module, once the whole model is built."""

    def softmax_scale(self, magnitude: float) -> float:
        """YaRN lengthens whole queries and keys by `magnitude`, which scales their product twice."""
        return (1 if self.partial_rotary else magnitude**2) / sqrt(self.head_dim)

    def attention_weights(self, tp: int) -> tuple[int, int]:
        """A layer's that TP splits, and those that it does not. vLLM repeats KV heads to fill its ranks."""
        return 2 * self.hidden * self.head_dim * (self.heads + max(self.kv_heads, tp)), 0

    def attention_bytes(self, tp: int, own_rows: float, value_bytes: int, norm_bytes: int) -> float:
        """Kept for a token's backward pass. `own_rows` is a rank's share under sequence parallelism."""
        query, key = (heads * self.head_dim / tp for heads in (self.heads, self.kv_heads))
        # The fused projection, which the values are a view of; rotated queries and keys; the output; angles.
        kept = 3 * query + 3 * key + 4 * self.head_dim
        return kept * value_bytes + self.qk_norm * (query + key) * norm_bytes

    def cached_values(self, tp: int, in_vllm: bool) -> int:
        """By a rank of the sampler, for each token in each layer."""
        return 2 * ceil(self.kv_heads / tp) * self.head_dim

    def cache_bytes(self, tp: int, in_vllm: bool, value_bytes: int) -> tuple[int, int]:
        """What a rank of the sampler holds for each token, and for each sequence however long it is."""
        deltas = self.kinds.count("delta")
        per_token = (self.layers - deltas) * self.cached_values(tp, in_vllm) * value_bytes
        if not self.delta:
            return per_token, 0
        own = self.delta.share(tp)
        state, tail = 4 * own.key_dim * own.value_channels, (own.conv_width - 1) * own.conv_channels
        return per_token, deltas * (state + tail * value_bytes)

    @classmethod
    def block_values(cls) -> dict[str, tuple[Any, ...]]:
        """The values that a model block may give these keys, if it sets them."""
        lacking = {"multi_latent_attention": (False,), "num_experts": (None,)}
        lacking |= dict.fromkeys((*DELTA_KEYS, "full_attention_interval"), (None,))
        return {"add_qkv_bias": (cls.qkv_bias,), "qk_layernorm": (cls.qk_norm,), **lacking}

    @classmethod
    def block_problems(cls, block: Fields) -> Iterable[str]:
        return ()

    @classmethod
    def fields_of_block(cls, block: Fields) -> dict[str, Any]:
        """Beyond those that every family has."""
        heads, groups = block["num_attention_heads"], block["num_query_groups"]
        return {
            "num_key_value_heads": (block["group_query_attention"] is not False and groups) or heads,
            "head_dim": block["kv_channels"] or block["hidden_size"] // heads,
        }
