"""Megatron's tensors as Hugging Face tensors. Loading, saving, export and the weight sync all go by these."""

from typing import NamedTuple

ROWS, COLUMNS, WHOLE = 0, 1, None


class WeightMapping(NamedTuple):
    """A Megatron tensor as Hugging Face tensors, stacked by rows within each tensor-parallel shard."""

    parts: tuple[str, ...]
    split: int | None  # the dimension that tensor parallelism cuts
    per_kv_head: bool = False  # the parts alternate once per KV head
    sections: tuple[int, ...] = ()  # the first part's rows, if tensor parallelism cuts each section apart


class Stack(NamedTuple):
    """A tensor [expert, row, ...] in which transformers holds these tensors of all of a layer's experts."""

    parts: tuple[str, ...]  # one below the other
    transposed: bool = False  # it is [expert, column, row]
    interleaved: bool = False  # the parts' rows alternate


# Keys are Megatron's names. In a layer, both sides leave out its prefix, and {} is an expert's number.
WeightTable = dict[str, WeightMapping]
LinearSizes = dict[str, tuple[int, int]]  # outputs and inputs, by Hugging Face's name within a layer


def mlp_tensors(megatron: str, hf: str) -> WeightTable:
    gate, up, down = (f"{hf}.{name}_proj.weight" for name in ("gate", "up", "down"))
    return {
        f"{megatron}.linear_fc1.weight": WeightMapping((gate, up), ROWS),
        f"{megatron}.linear_fc2.weight": WeightMapping((down,), COLUMNS),
    }


def mlp_sizes(hf: str, hidden: int, ffn: int) -> LinearSizes:
    widening = dict.fromkeys((f"{hf}.gate_proj", f"{hf}.up_proj"), (ffn, hidden))
    return widening | {f"{hf}.down_proj": (hidden, ffn)} if ffn else {}


def qkv_tensors(kind: str) -> WeightTable:
    parts = tuple(f"self_attn.{letter}_proj.{kind}" for letter in "qkv")
    return {f"self_attention.linear_qkv.{kind}": WeightMapping(parts, ROWS, per_kv_head=True)}


def attention_tensors(**renamed: tuple[str, int | None]) -> WeightTable:
    return {
        f"self_attention.{name}.weight": WeightMapping((f"self_attn.{hf}.weight",), split)
        for name, (hf, split) in renamed.items()
    }


STACKS = {  # by the name after `experts.`
    "gate_up_proj": Stack(("gate_proj.weight", "up_proj.weight")),
    "down_proj": Stack(("down_proj.weight",)),
}
ENDS = {
    "embedding.word_embeddings.weight": WeightMapping(("model.embed_tokens.weight",), ROWS),
    "decoder.final_layernorm.weight": WeightMapping(("model.norm.weight",), WHOLE),
    "output_layer.weight": WeightMapping(("lm_head.weight",), ROWS),
    "output_layer.score": WeightMapping(("score.weight",), WHOLE),
}
LAYER = {
    "input_layernorm.weight": WeightMapping(("input_layernorm.weight",), WHOLE),
    "pre_mlp_layernorm.weight": WeightMapping(("post_attention_layernorm.weight",), WHOLE),
    **attention_tensors(linear_proj=("o_proj", COLUMNS)),
    **mlp_tensors("mlp", "mlp"),
}
QK_NORMS = attention_tensors(q_layernorm=("q_norm", WHOLE), k_layernorm=("k_norm", WHOLE))
