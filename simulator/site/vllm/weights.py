"""The part of the weights that one rank holds, and the two ways to reload it."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from vllm.model_executor.model_loader.reload.meta import SKIP_TENSORS

Placement = dict[int, list[int]]  # by layer, the expert in each slot. The ranks hold equal runs of slots
_EXPERT = re.compile(r"model\.layers\.(\d+)\.mlp\.experts\.(\d+)\.(\w+\.(?:weight|bias))")
ALONE: Any = SimpleNamespace(size=lambda: 1, rank=lambda: 0)  # the group of a process that has no others


class Weights:
    """Experts lie in slots, transposed as on Ascend. Other tensors are cut over the tensor-parallel ranks."""

    def __init__(
        self,
        shapes: dict[str, torch.Size],
        dtype: torch.dtype,
        placement: Placement,
        tp: dist.ProcessGroup,
        ep: dist.ProcessGroup | None,
    ) -> None:
        self._shapes, self._dtype, self._tp, self._ep = shapes, dtype, tp, ep
        self.initial = self.routing = placement
        self.parts: dict[str | tuple[int, int, str], Tensor] = {}
        self.order: list[str] = []
        self.peak_buffered_bytes = 0

    def own_slots(self, layer: int) -> range:
        slots = len(self.initial[layer])
        if self._ep is None:
            return range(slots)
        share = slots // self._ep.size()
        return range(self._ep.rank() * share, (self._ep.rank() + 1) * share)

    def destroy(self) -> None:
        self.parts = {key: torch.full_like(part, torch.nan) for key, part in self.parts.items()}

    def reload_directly(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        for name, tensor in self._checked(tensors):
            self._write(name, tensor, self.initial)

    def reload_layerwise(self, tensors: Iterable[tuple[str, Tensor]], layers_complete: bool) -> None:
        """Keeps every tensor offered to a layer of experts, other ranks' too, until the layer has its own."""
        parts = {expert[3] for expert in map(_EXPERT.fullmatch, self._shapes) if expert}
        awaited = {
            layer: {(row[slot], part) for slot in self.own_slots(layer) for part in parts}
            for layer, row in self.initial.items()
        }
        buffered: dict[int, list[tuple[str, Tensor]]] = defaultdict(list)

        def process(layer: int) -> None:
            del awaited[layer]
            for name, tensor in buffered.pop(layer):
                self._write(name, tensor, self.initial)

        for name, tensor in self._checked(tensors):
            if name.endswith(".sinks") and "sinks" not in SKIP_TENSORS:  # they are copied to the meta device
                tensor = torch.zeros_like(tensor)
            if not (expert := _EXPERT.fullmatch(name)):
                self._write(name, tensor, self.initial)
            elif (layer := int(expert[1])) in awaited:
                buffered[layer].append((name, tensor))
                held = sum(t.numel() * t.element_size() for kept in buffered.values() for _, t in kept)
                self.peak_buffered_bytes = max(self.peak_buffered_bytes, held)
                awaited[layer].discard((int(expert[2]), expert[3]))
                if layers_complete and not awaited[layer]:
                    process(layer)
        for layer in list(buffered):
            process(layer)

    def move_experts(self, placement: Placement) -> None:
        """Tokens follow the experts. A reload does not: it still fills the initial slots."""
        for name, tensor in self.whole().items():
            self._write(name, tensor, placement)
        self.routing = placement

    def whole(self) -> dict[str, Tensor]:
        """The model as tokens meet it, put together from the ranks of this engine."""
        peers = gather(self.parts, self._tp)
        holders = peers if self._ep is None else gather(self.parts, self._ep)
        whole = {}
        for name in self._shapes:
            if not (expert := _EXPERT.fullmatch(name)):
                whole[name] = torch.cat([parts[name] for parts in peers])
                continue
            layer, number = int(expert[1]), int(expert[2])
            keys = [
                (layer, slot, expert[3]) for slot, held in enumerate(self.routing[layer]) if held == number
            ]
            # Each rank prefers another replica, so a wrong one shows.
            key = keys[(dist.get_rank() if dist.is_initialized() else 0) % len(keys)]
            whole[name] = torch.cat([parts[key].t() for parts in holders if key in parts])
        return whole

    def _checked(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        self.order = []
        for name, tensor in tensors:
            if name not in self._shapes:
                raise KeyError(name)
            assert tensor.shape == self._shapes[name], name
            self.order.append(name)
            yield name, tensor
        # vLLM counts parameters, each of which stacks a layer's experts. So it misses no single one of them.
        if missing := {_stacked(name) for name in self._shapes} - set(map(_stacked, self.order)):
            raise RuntimeError(f"the update did not load {sorted(missing)}")

    def _write(self, name: str, tensor: Tensor, placement: Placement) -> None:
        dtype = torch.float32 if name.endswith("e_score_correction_bias") else self._dtype
        tensor = tensor.cpu().to(dtype)
        expert = _EXPERT.fullmatch(name)
        if not expert or self._ep is None:
            tensor = tensor.tensor_split(self._tp.size())[self._tp.rank()]
        if not expert:
            self.parts[name] = tensor.clone()
            return
        layer = int(expert[1])
        for slot in self.own_slots(layer):
            if placement[layer][slot] == int(expert[2]):
                self.parts[layer, slot, expert[3]] = tensor.t().clone()


def _stacked(name: str) -> str:
    return re.sub(r"\.experts\.\d+\.", ".experts.", name)


def gather(value: Any, group: dist.ProcessGroup) -> list[Any]:
    if group.size() == 1:
        return [value]
    values = [None] * group.size()
    dist.all_gather_object(values, value, group=group)
    return values
