"""One rank of a full-size run, on shapes alone: the product's own Worker, with no weights, peers or vLLM."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from mindspeed_rl_port.config.groups import parallel_sizes
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.config.schema.role import RoleConfig
from mindspeed_rl_port.devices import fused_check
from mindspeed_rl_port.devices.environment import prepare_environment
from mindspeed_rl_port.engine import worker
from mindspeed_rl_port.families import shape_of
from mindspeed_rl_port.families.lora import adapter_shapes, adapter_table, is_factor
from mindspeed_rl_port.families.tensors import ENDS
from mindspeed_rl_port.memory.rollout import sampler_memory
from mindspeed_rl_port.models.architecture import read_architecture, tensor_shapes
from mindspeed_rl_port.models.settings import training_dtype
from mindspeed_rl_port.models.shards import Reader, ShardSlice
from mindspeed_rl_port.weights import stream
from mindspeed_rl_port.weights.source import WeightSource
from simulator.driver import VISIBLE
from simulator.install import install
from simulator.ledger import LEDGER
from simulator.tensors import device


@dataclass(frozen=True)
class _Outline(WeightSource):
    def reader(self) -> Reader:
        return lambda name, index: torch.zeros(()).expand(self.shapes[name])[index]


class _Sampler:
    """It takes the weight stream as vLLM does. Its own memory is the planner's figure, not a count."""

    def __init__(self, hf: Any, config: Config, kind: str) -> None:
        self._planned = sampler_memory(config, shape_of(hf.to_dict()))
        LEDGER.communicator_bytes += int(self._planned.buffers)
        self.has_base = False  # so every sync is the first, which is the largest

    def load(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        LEDGER.allocated.reset_peak()  # the training state has left by now
        self._weights = torch.empty(int(self._planned.weights) // 2, dtype=torch.bfloat16, device=device())
        self.load_adapters(tensors)

    def load_adapters(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        for _name, _tensor in tensors:  # like any loader, it holds one tensor while it asks for the next
            pass

    def abort(self) -> dict[int, Any]:
        return {}

    def sleep(self) -> None:
        del self._weights


@contextmanager
def full_size_rank(
    config: Config, architectures: dict[str, dict[str, Any]], rank: int
) -> Iterator[tuple[worker.Worker, dict[str, WeightSource]]]:
    """Changes torch for good, so give it a process of its own."""
    kind = config.run.device
    os.environ.pop(VISIBLE[kind], None)  # it speaks of real devices
    prepare_environment(config, kind)
    install(kind, shapes_only=True)
    sources = {name: _outline(name, fields) for name, fields in architectures.items()}
    with (
        tempfile.TemporaryDirectory() as folder,
        # These checks need values.
        patch.multiple(
            worker,
            check_kernel=_unchecked,
            check_links=_unchecked,
            try_flash_3=lambda *args: [],
            VllmEngine=_Sampler,
        ),
        patch.object(fused_check, "_check", _unchecked),
    ):
        store = Path(folder, "store").as_uri()
        yield worker.Worker(config, sources, kind, rank, config.actor.layout.num_ranks, store), sources


@contextmanager
def peers_holding_the_rest(role: RoleConfig, source: WeightSource, rank: int) -> Iterator[None]:
    """Inside it, the weight stream hears that other ranks hold every shard that this one lacks."""

    def gather(held: list[list[Any]], own: list[Any]) -> None:
        held[rank], known = own, set(own)
        peers = [peer for peer in range(len(held)) if peer != rank]
        for piece in _pieces(role, source, of_adapters=all(is_factor(piece[0].names[0]) for piece in own)):
            if piece not in known:
                held[peers[piece.number % len(peers)]].append(piece)

    with patch.object(stream.dist, "all_gather_object", gather):
        yield


def _unchecked(*args: Any, **kwargs: Any) -> dict[str, float]:
    return {}


def _outline(name: str, fields: dict[str, Any]) -> WeightSource:
    hf = read_architecture(fields, name)
    shapes = tensor_shapes(hf, value_head=name in ("critic", "reward"))
    return _Outline("", fields, hf, shapes, drawn={}, seed=0, notices=[])


def _pieces(role: RoleConfig, source: WeightSource, of_adapters: bool) -> Iterator[Any]:
    model = shape_of(source.config.to_dict())
    sizes = parallel_sizes(role, model.layers)
    rows, table, whole = list(ENDS.values()), model.tensors(), source.shapes
    if of_adapters:
        targets = role.lora.lora_target_modules
        table, whole = adapter_table(model, targets), adapter_shapes(model, targets, role.lora.lora_r)
    for layer in range(model.layers):
        for key, row in table.items():
            for expert in range(model.experts if "{}" in key else 1):
                parts = tuple(f"model.layers.{layer}.{part.format(expert)}" for part in row.parts)
                rows.append(row._replace(parts=parts))
    for row in (row for row in rows if row.parts[0] in whole):
        ranks = sizes[
            "expert_tensor_parallel_size" if ".experts." in row.parts[0] else "tensor_model_parallel_size"
        ]
        cut = ShardSlice.of(row, whole, 1 if row.split is None else ranks, model.kv_heads)
        names, shapes, count = cut.names, cut.shapes, cut.count
        shape = [sum(shape[0] for shape in shapes), *shapes[0][1:]]
        shape[cut.dim] = -(-shape[cut.dim] // count)
        dtype = torch.float32 if names[0].endswith(model.always_fp32) else training_dtype(role)
        yield from (stream._Piece(cut, number, tuple(shape), dtype) for number in range(count))
