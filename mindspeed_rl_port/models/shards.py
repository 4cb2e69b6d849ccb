"""Which slice of which Hugging Face tensors each local Megatron tensor holds."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from torch import Tensor

from mindspeed_rl_port.families.lora import is_factor
from mindspeed_rl_port.families.shape import Shape
from mindspeed_rl_port.families.tensors import ENDS, WeightMapping, WeightTable
from mindspeed_rl_port.models.architecture import Shapes

Reader = Callable[[str, tuple[slice, ...]], Tensor]


@dataclass(frozen=True)
class ShardSlice:
    """How Hugging Face tensors are cut into `count` shards and stacked. The same on every rank."""

    names: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    dim: int
    count: int
    rounds: int  # how many times the parts alternate within a shard

    def _extent(self, shape: tuple[int, ...]) -> int:
        return -(-shape[self.dim] // self.count)  # only a vocabulary is ever rounded up

    def rows_per_round(self, shape: tuple[int, ...]) -> int:
        return (self._extent(shape) if self.dim == 0 else shape[0]) // self.rounds

    def _parts(self, shard: Tensor) -> tuple[Tensor, ...]:
        """Views [round, rows, ...] of a shard, one per name."""
        rows = [self.rows_per_round(shape) for shape in self.shapes]
        return shard.unflatten(0, (self.rounds, -1)).split(rows, dim=1)

    def fill(self, shard: Tensor, index: int, read: Reader) -> None:
        for name, shape, part in zip(self.names, self.shapes, self._parts(shard), strict=True):
            start, end = (min(i * self._extent(shape), shape[self.dim]) for i in (index, index + 1))
            real_rows = (end - start if self.dim == 0 else shape[0]) // self.rounds
            part[:, real_rows:] = 0
            if real_rows:
                values = read(name, (slice(None),) * self.dim + (slice(start, end),))
                part[:, :real_rows] = values.unflatten(0, (self.rounds, -1))

    def assemble(self, shards: Sequence[Tensor]) -> Iterator[tuple[str, Tensor]]:
        for name, shape, *parts in zip(self.names, self.shapes, *map(self._parts, shards), strict=True):
            pieces = [part.flatten(0, 1) for part in parts]
            whole = torch.cat(pieces, self.dim) if self.count > 1 else pieces[0]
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
            rounds = shape.kv_heads // count if mapping.per_kv_head else 1
            part_shapes = tuple(shapes[part] for part in mapping.parts)
            cut = ShardSlice(mapping.parts, part_shapes, mapping.split or 0, count, rounds)
            yield Shard(cut, index, tensor)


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
