"""Which experts each rank of a vLLM engine holds: MindSpeed-RL's EPLB maps, and vllm-ascend's own."""

import functools
import json
from collections import Counter
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field

from mindspeed_rl_port.config.files import reading
from mindspeed_rl_port.config.schema.generation import GenerateConfig
from mindspeed_rl_port.config.schema.values import Count, Size

MAKE_A_MAP = "make a map with cli/eplb_generate_map_ds.py, as docs/rollout.md shows"


class ExpertMap(NamedTuple):
    layers: list[list[list[int]]]  # by expert layer, then by rank: the experts that it holds

    @property
    def ranks(self) -> int:
        return len(self.layers[0])

    @property
    def slots(self) -> int:
        """Of one layer, on all the ranks. Those beyond the number of experts hold replicas."""
        return self.ranks * len(self.layers[0][0])

    @property
    def experts(self) -> int:
        return 1 + max(max(held) for layer in self.layers for held in layer)

    def for_mindspeed_rl(self) -> dict[str, Any]:
        layers = []
        for number, layer in enumerate(self.layers):
            devices = [{"device_id": rank, "device_expert": held} for rank, held in enumerate(layer)]
            layers.append({"layer_id": number, "device_count": self.ranks, "device_list": devices})
        return {"moe_layer_count": len(layers), "layer_list": layers}

    def for_vllm_ascend(self) -> dict[str, Any]:
        target = {
            "num_logical_experts": self.experts,
            "num_redundant_experts": self.slots - self.experts,
            "physical_to_logical_map": [[e for held in layer for e in held] for layer in self.layers],
        }
        return {"version": 1, "ep_size": self.ranks, "target": target}


class _Device(BaseModel):
    device_id: Count
    device_expert: list[Count] = Field(min_length=1)


class _Layer(BaseModel):
    layer_id: Count
    device_count: Size
    device_list: list[_Device]


class _MindSpeedFile(BaseModel):
    moe_layer_count: Size
    layer_list: list[_Layer]

    def expert_map(self) -> ExpertMap:
        layers = _in_order(self.layer_list, "layer_id", self.moe_layer_count, "layer_list")
        devices = (
            _in_order(layer.device_list, "device_id", layer.device_count, f"layer {layer.layer_id}")
            for layer in layers
        )
        return _checked(ExpertMap([[device.device_expert for device in layer] for layer in devices]))


class _Target(BaseModel):
    num_logical_experts: Size
    num_redundant_experts: Count
    physical_to_logical_map: list[list[Count]] = Field(min_length=1)


class _AscendFile(BaseModel):
    version: Literal[1]
    ep_size: Size
    target: _Target

    def expert_map(self) -> ExpertMap:
        experts, rows = self.target.num_logical_experts, self.target.physical_to_logical_map
        slots = experts + self.target.num_redundant_experts
        if slots % self.ep_size:
            raise ValueError(f"its {slots} slots do not divide by ep_size={self.ep_size}")
        for number, row in enumerate(rows):
            if len(row) != slots:
                raise ValueError(f"layer {number} has {len(row)} slots, not {slots}")
        share = slots // self.ep_size
        found = _checked(ExpertMap([[row[i : i + share] for i in range(0, slots, share)] for row in rows]))
        if found.experts != experts:
            raise ValueError(f"it places {found.experts} experts, but num_logical_experts is {experts}")
        return found


def read_expert_map(path: str) -> ExpertMap:
    file = Path(path).expanduser().absolute()
    with reading(
        f"generate_config.expert_map_path={path} as an expert map", f"Remove the key, or {MAKE_A_MAP}."
    ):
        return _read(file, file.stat().st_mtime_ns)


def expert_map_at_hand(settings: GenerateConfig) -> ExpertMap | None:
    """`msrl check` and `msrl plan` also work away from the cluster's files. A launch needs the map."""
    path = settings.expert_map_path
    return read_expert_map(path) if path and Path(path).expanduser().is_file() else None


@functools.lru_cache(maxsize=1)  # the planner asks thousands of times
def _read(file: Path, modified: int) -> ExpertMap:
    fields = json.loads(file.read_bytes())
    if isinstance(fields, dict) and "layer_list" in fields:
        return _MindSpeedFile.model_validate(fields).expert_map()
    if isinstance(fields, dict) and "target" in fields:
        return _AscendFile.model_validate(fields).expert_map()
    raise ValueError("it has neither MindSpeed-RL's `layer_list` nor vllm-ascend's `target`")


def _in_order(entries: list[Any], key: str, count: int, place: str) -> list[Any]:
    if len(entries) != count:
        raise ValueError(f"{place} should have {count} entries, and has {len(entries)}")
    by_id = {getattr(entry, key): entry for entry in entries}
    if missing := set(range(count)) - by_id.keys():
        raise ValueError(f"{place} has no entry with {key} {min(missing)}")
    return [by_id[number] for number in range(count)]


def _checked(found: ExpertMap) -> ExpertMap:
    ranks, share, experts = found.ranks, found.slots // found.ranks, found.experts
    for number, layer in enumerate(found.layers):
        if len(layer) != ranks:
            raise ValueError(f"layer {number} has {len(layer)} devices, and layer 0 has {ranks}")
        for rank, held in enumerate(layer):
            place = f"layer {number}, device {rank}"
            if len(held) != share:
                raise ValueError(f"{place} holds {len(held)} experts, and the first device holds {share}")
            ((expert, times),) = Counter(held).most_common(1)
            if times > 1:
                raise ValueError(f"{place} holds expert {expert} more than once")
        placed = {expert for held in layer for expert in held}
        if len(placed) != experts:
            absent = next(expert for expert in range(experts) if expert not in placed)
            raise ValueError(f"its experts go up to {experts - 1}, but layer {number} lacks expert {absent}")
    return found
