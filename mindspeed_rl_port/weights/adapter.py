"""Reads a LoRA adapter: PEFT's folder, or a role's folder in a checkpoint of ours."""

import json
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, NoReturn

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.families import shape_of
from mindspeed_rl_port.families.lora import repeated_factors
from mindspeed_rl_port.models.architecture import Shapes
from mindspeed_rl_port.models.shards import Reader
from mindspeed_rl_port.storage.adapter_folder import (
    ADAPTER_CONFIG,
    BASE_CONFIG,
    read_base_record,
    read_peft_config,
)
from mindspeed_rl_port.weights.safetensors import text_name
from mindspeed_rl_port.weights.torch_dist import METADATA, ShardedFiles
from mindspeed_rl_port.weights.torch_file import read_torch_file

PEFT_PREFIX = "base_model.model."
ADAPTER_FILES = SAFETENSORS, PICKLED = "adapter_model.safetensors", "adapter_model.bin"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_LORA_TENSOR = re.compile(r"(.+)\.lora_(?:embedding_)?(A|B|magnitude_vector)(?:\.default)?(?:\.weight)?")
_SAMPLED_UPDATES, _SAMPLED_ROWS = 64, 32
_NOTABLE_ROUNDING = 0.1


class _Update(NamedTuple):
    """Where the factors of one weight lie. PEFT may stack those of a layer's experts, and of gate and up."""

    stored: Mapping[str, str]  # the names of A, B and DoRA's magnitude_vector
    scale: float
    rank: int
    expert: int = 0
    experts: int = 1
    rows: slice = slice(None)


class Adapter:
    """The weights that it changes go by their names in the base, whose `shapes` it must fit."""

    def __init__(self, folder: Path, shapes: Shapes) -> None:
        self.folder, self._config, self._base_shapes = folder, read_peft_config(folder), shapes
        self._shapes, self._read = open_tensors(folder)
        self.updates: dict[str, _Update] = {}
        self.replaced: dict[str, str] = {}  # whole tensors, with their stored names
        modules: dict[str, dict[str, str]] = {}
        for stored in sorted(self._shapes):
            name = text_name(stored.removeprefix(PEFT_PREFIX))
            if match := _LORA_TENSOR.fullmatch(name):
                modules.setdefault(match[1], {})[match[2]] = stored
            else:
                name = re.sub(r"\.(base_layer|modules_to_save(\.default)?)(?=\.)", "", name)
                self._check_fit(stored, name, self._shapes[stored])
                self.replaced[name] = stored
        for module, parts in modules.items():
            self.updates.update(self._updates_of(module, parts))
        if not self.updates:
            self._refuse("it holds no LoRA tensors. Save it again, from the gathered state of all ranks")

    @property
    def has_magnitudes(self) -> bool:
        return self._config.use_dora

    @property
    def had_dropout(self) -> bool:
        return bool(getattr(self._config, "lora_dropout", 0))

    def unties(self) -> bool:
        """Whether it gives the embedding or the head weights of its own, where the base ties them."""
        changes_ends = not {EMBEDDING, HEAD}.isdisjoint({*self.updates, *self.replaced})
        if changes_ends and getattr(self._config, "ensure_weight_tying", False):
            self._refuse("ensure_weight_tying is not supported. Merge it with PEFT, and load that model")
        return changes_ends

    def factors(self, name: str) -> tuple[Tensor, Tensor, float]:
        """A, B and the scale, of which the weight gains scale * B A."""
        stored, scale, rank, expert, experts, rows = self.updates[name]
        a, b = self._read(stored["A"]), self._read(stored["B"])
        if name == EMBEDDING:
            a, b = b.T, a.T
        return a[expert * rank :][:rank].float(), b[rows, expert::experts].float(), scale

    def whole(self, name: str) -> Tensor:
        return self._read(self.replaced[name])

    def over(self, base: Reader, merged: bool) -> Reader:
        """The base with the whole tensors that are held here. If `merged`, with the updates too, in fp32."""

        def read_base(name: str, index: tuple[slice, ...]) -> Tensor:
            return self.whole(name)[index] if name in self.replaced else base(name, index)

        def read_merged(name: str, index: tuple[slice, ...]) -> Tensor:
            if name not in self.updates:
                return read_base(name, index)
            rows, (a, b, scale) = index[0] if index else slice(None), self.factors(name)
            weight = torch.addmm(read_base(name, (rows,)).float(), b[rows], a, alpha=scale)
            if magnitudes := self.updates[name].stored.get("magnitude_vector"):
                weight *= (self._read(magnitudes)[rows].float() / weight.norm(dim=1))[:, None]
            return weight[(slice(None), *index[1:])]

        return read_merged if merged else read_base

    def samples(self) -> Iterator[bytes]:
        """A few of its values, which tell it from another adapter."""
        for name in _spread(self.updates):
            a, b, scale = self.factors(name)
            yield torch.cat([a[0], scale * b[0]]).numpy().tobytes()
        for name in _spread(self.replaced):
            yield self.whole(name)[:1].float().numpy().tobytes()

    def rounding_warning(self, base: Reader) -> str | None:
        """If bf16 would lose much of the update, as judged by some rows of some weights."""
        rows = (slice(0, _SAMPLED_ROWS),)
        read_before, read_after = self.over(base, merged=False), self.over(base, merged=True)
        size = error = 0.0
        for name in _spread(self.updates):
            before, after = read_before(name, rows).float(), read_after(name, rows)
            kept = after.bfloat16().float() - before.bfloat16().float()
            size += float((after - before).square().sum())
            error += float((after - before - kept).square().sum())
        if not size or (share := math.sqrt(error / size)) < _NOTABLE_ROUNDING:
            return None
        return (
            f"Warning: bf16 rounds the adapter's update once merged, by an error of {share:.0%} of its size."
        )

    def _updates_of(self, module: str, stored: Mapping[str, str]) -> Iterator[tuple[str, _Update]]:
        config, is_stacked = self._config, module.endswith((".experts", ".experts.base_layer"))
        needed = {"A", "B", *(["magnitude_vector"] if config.use_dora else [])}
        if stored.keys() != needed:
            found = " and ".join(f"lora_{part}" for part in sorted(stored))
            self._refuse(f"{module} has {found}, with use_dora={config.use_dora}. Save it again")
        if any(len(self._shapes[stored[factor]]) != 2 for factor in "AB"):
            self._refuse(f"the factors of {module} are not matrices. Save it again, gathered from all ranks")
        (rows_of_a, inputs), (outputs, columns_of_b) = (self._shapes[stored[factor]] for factor in "AB")
        experts, parts = 1, [f"{module}.weight"]
        key = parts[0] if config.targets_weight(module) else module
        if is_stacked:
            key, parts, experts = self._stacked(module.removesuffix(".base_layer"), (outputs, inputs))
        is_renamed = ".experts" in module or module.endswith(".gate")  # by PEFT, among the config's targets
        if not is_renamed and parts[0] in self._base_shapes and (field := config.field_against(module)):
            self._refuse(f"it has tensors for {module}, which {field} leaves out. Restore {ADAPTER_CONFIG}")
        rank, scale = config.rank_and_scale(key)
        if {rows_of_a, columns_of_b} != {rank * experts}:
            self._refuse(
                f"{stored['A']} has {rows_of_a} rows, but r and rank_pattern give it {rank * experts}. "
                f"Restore {ADAPTER_CONFIG}"
            )
        height = outputs // len(parts)
        if parts == [EMBEDDING] and config.use_dora:
            self._refuse(
                "use_dora is not supported on the embedding. Merge it with PEFT, and load that model"
            )
        for expert in range(experts):
            for number, part in enumerate(parts):
                name, rows = part.format(expert), slice(number * height, (number + 1) * height)
                self._check_fit(
                    stored["A"], name, (inputs, height) if name == EMBEDDING else (height, inputs)
                )
                rows = slice(None) if name == EMBEDDING else rows
                yield name, _Update(stored, scale, rank, expert, experts, rows)

    def _stacked(self, module: str, sizes: tuple[int, int]) -> tuple[str, list[str], int]:
        """The parameter, its parts and the number of experts. Only the shapes tell which one a name means."""
        experts = 1
        while f"{module}.{experts}.down_proj.weight" in self._base_shapes:
            experts += 1
        is_down = sizes == self._base_shapes.get(f"{module}.0.down_proj.weight")
        kind = "down_proj" if is_down else "gate_up_proj"
        names = (kind,) if f"{module}.0.{kind}.weight" in self._base_shapes else ("gate_proj", "up_proj")
        return f"{module}.{kind}", [f"{module}.{{}}.{name}.weight" for name in names], experts

    def _check_fit(self, stored: str, name: str, shape: tuple[int, ...]) -> None:
        if (own := self._base_shapes.get(name)) != shape:
            found = f"has shape {list(own)} in the base, not {list(shape)}" if own else "the base lacks"
            self._refuse(
                f"{stored} is for {name}, which {found}. Name the model that it was trained on in "
                "lora_base_model, with any tokens that were added to it"
            )

    def _refuse(self, problem: str) -> NoReturn:
        raise UserError(f"The adapter in {self.folder} cannot be used: {problem}.")


def _spread(names: Collection[str]) -> list[str]:
    return sorted(names)[:: len(names) // _SAMPLED_UPDATES + 1]


def open_tensors(folder: Path) -> tuple[Shapes, Callable[[str], Tensor]]:
    """Each is read from the disk only when it is used."""
    if (folder / METADATA).exists() and (record := read_base_record(folder)):
        files, shape = ShardedFiles(folder), shape_of(json.loads((folder / BASE_CONFIG).read_bytes()))
        repeats = repeated_factors(shape, record.role_keys["lora_target_modules"])
        shapes = files.shapes | {name: files.shapes[first] for name, first in repeats.items()}
        return shapes, lambda name: files.read(repeats.get(name, name), ())
    if (file := folder / SAFETENSORS).exists():
        try:
            tensors = load_file(file)
        except (OSError, SafetensorError) as error:
            raise UserError(f"{file} cannot be read ({error}). Download or copy it again.") from error
    elif (file := folder / PICKLED).exists():
        tensors = read_torch_file(file)
        tensors.pop("_metadata", None)  # an attribute of a state_dict
        if not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
            raise UserError(f"{file} holds more than tensors. Save it with PEFT's save_pretrained().")
    else:
        raise UserError(f"{folder} has {ADAPTER_CONFIG}, but no {SAFETENSORS} or {PICKLED}. Copy it again.")
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}, tensors.__getitem__
