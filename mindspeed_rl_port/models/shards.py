"""Which slice of which Hugging Face tensors each local Megatron tensor holds."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import NamedTuple

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from torch import Tensor

from mindspeed_rl_port.families.lora import is_factor
from mindspeed_rl_port.families.shape import Shape
from mindspeed_rl_port.families.tensors import ENDS, WeightMapping, WeightTable
from mindspeed_rl_port.models.architecture import Shapes

Reader = Callable[[str, tuple[slice, ...]], Tensor]


class Band(NamedTuple):
    """Rows of a Hugging Face tensor that are cut as one: all of them, or a section."""

    name: str
    whole: tuple[int, ...]  # the tensor's shape
    top: int
    shape: tuple[int, ...]


@dataclass(frozen=True)
class ShardSlice:
    """How Hugging Face tensors are cut into `count` shards and stacked. The same on every rank."""

    names: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    dim: int
    count: int
    rounds: int  # how many times the parts alternate within a shard
    sections: tuple[int, ...] = ()  # of the first tensor

    @classmethod
    def of(cls, mapping: WeightMapping, shapes: Shapes, count: int, kv_heads: int) -> "ShardSlice":
        part_shapes = tuple(shapes[part] for part in mapping.parts)
        rounds = kv_heads // count if mapping.per_kv_head else 1
        return cls(mapping.parts, part_shapes, mapping.split or 0, count, rounds, mapping.sections)

    def bands(self) -> Iterator[Band]:
        for name, shape in zip(self.names, self.shapes, strict=True):
            heights = (name == self.names[0] and self.sections) or shape[:1]
            for height, bottom in zip(heights, accumulate(heights), strict=True):
                yield Band(name, shape, bottom - height, (height, *shape[1:]))

    def _extent(self, shape: tuple[int, ...]) -> int:
        return -(-shape[self.dim] // self.count)  # only a vocabulary is ever rounded up

    def rows_per_round(self, shape: tuple[int, ...]) -> int:
        return (self._extent(shape) if self.dim == 0 else shape[0]) // self.rounds

    def parts(self, shard: Tensor) -> tuple[Tensor, ...]:
        """Views [round, rows, ...] of a shard, one per band."""
        rows = [self.rows_per_round(band.shape) for band in self.bands()]
        return shard.unflatten(0, (self.rounds, -1)).split(rows, dim=1)

    def fill(self, shard: Tensor, index: int, read: Reader) -> None:
        for (name, _, top, shape), part in zip(self.bands(), self.parts(shard), strict=True):
            start, end = (min(i * self._extent(shape), shape[self.dim]) for i in (index, index + 1))
            real_rows = (end - start if self.dim == 0 else shape[0]) // self.rounds
            part[:, real_rows:] = 0
            if real_rows:
                values = read(name, (slice(None),) * self.dim + (slice(top + start, top + end),))
                part[:, :real_rows] = values.unflatten(0, (self.rounds, -1))

    def assemble(self, shards: Sequence[Tensor]) -> Iterator[tuple[str, Tensor]]:
        by_band = zip(self.bands(), *map(self.parts, shards), strict=True)
        for (name, shape), bands in groupby(by_band, key=lambda row: row[0][:2]):
            pieces = [part.flatten(0, 1) for _, *parts in bands for part in parts]
            whole = torch.cat(pieces, self.dim) if len(pieces) > 1 else pieces[0]
            yield name, whole.narrow(self.dim, 0, shape[self.dim])


@dataclass(frozen=True, eq=False)
class Shard:
    cut: ShardSlice
    index: int
    tensor: Tensor

    @property
    def is_adapter(self) -> bool:
        return is_factor(self.cut.names[0])


def fill(shards: Sequence[Shard], read: Reader) -> None:
    for shard in shards:
        shard.cut.fill(shard.tensor.detach(), shard.index, read)


def local_shards(
    chunks: Sequence[GPTModel], table: WeightTable, shape: Shape, shapes: Shapes
) -> Iterator[Shard]:
    tensor_group = parallel_state.get_tensor_model_parallel_group()
    expert_group = parallel_state.get_expert_tensor_parallel_group()
    for chunk in chunks:
        for name, tensor in chunk.state_dict(keep_vars=True).items():
            if tensor is None or name.endswith("_extra_state"):
                continue
            mapping, is_expert = _look_up(name, chunk, table, shape.tied)
            group = expert_group if is_expert else tensor_group
            index, count = (0, 1) if mapping.split is None else (group.rank(), group.size())
            yield Shard(ShardSlice.of(mapping, shapes, count, shape.kv_heads), index, tensor)


def _look_up(name: str, chunk: GPTModel, table: WeightTable, tied: bool) -> tuple[WeightMapping, bool]:
    """The table's row with global layer and expert numbers filled in, and whether it is an expert's."""
    in_layer = re.fullmatch(r"decoder\.layers\.(\d+)\.(.+)", name)
    if not in_layer:
        is_embedding = tied and name == "output_layer.weight"
        return ENDS["embedding.word_embeddings.weight" if is_embedding else name], False
    layer, key = chunk.decoder.layers[int(in_layer[1])], in_layer[2]
    expert = None
    if local := re.search(r"(?<=local_experts\.)\d+", key):
        expert = layer.mlp.local_expert_indices[int(local[0])]
        key = key[: local.start()] + "{}" + key[local.end() :]
    mapping = table[key]
    parts = tuple(f"model.layers.{layer.layer_number - 1}.{part.format(expert)}" for part in mapping.parts)
    return mapping._replace(parts=parts), expert is not None
