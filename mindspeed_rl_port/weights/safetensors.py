"""Read and write safetensors folders a tensor at a time."""

import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from mindspeed_rl_port.errors import UserError

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FUSED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}  # and their parts, by rows


class _Place(NamedTuple):
    """Where a tensor lies. transformers can save a layer's experts as one [expert, row, column]."""

    stored: str
    expert: tuple[int, ...] = ()
    first_row: int = 0


def _places(stored: str, shape: tuple[int, ...]) -> Iterator[tuple[str, tuple[int, ...], _Place]]:
    """The name and shape of each published tensor in a stored one."""
    prefix, _, kind = stored.rpartition(".")
    if not (prefix.endswith(".experts") and kind in _FUSED and len(shape) == 3):
        yield stored, shape, _Place(stored)
        return
    experts, rows, columns = shape[0], shape[1] // len(_FUSED[kind]), shape[2]
    for expert in range(experts):
        for number, part in enumerate(_FUSED[kind]):
            yield (
                f"{prefix}.{expert}.{part}.weight",
                (rows, columns),
                _Place(stored, (expert,), number * rows),
            )


class WeightFiles:
    """The tensors of a Hugging Face folder, with each expert apart. A folder with no weights has no names."""

    def __init__(self, folder: Path, fp8_block: tuple[int, ...] | None = None) -> None:
        self._fp8_block = fp8_block
        self._files: dict[str, Path] = {}
        self._places: dict[str, _Place] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        path = folder / _INDEX
        try:
            if path.exists() and not (folder / _SINGLE).exists():
                names = set(json.loads(path.read_bytes())["weight_map"].values())
                paths = [folder / name for name in sorted(names)]
            else:
                paths = list(folder.glob(_SINGLE))
            for path in paths:
                with safe_open(path, "pt") as file:
                    for stored in file.keys():  # noqa: SIM118
                        self._files[stored] = path
                        for name, shape, place in _places(stored, tuple(file.get_slice(stored).get_shape())):
                            self.shapes[name], self._places[name] = shape, place
        except (OSError, SafetensorError, ValueError, KeyError) as error:
            raise UserError(f"{path} cannot be read ({error}). Download or copy it again.") from error

    def read(self, name: str, index: tuple[slice, ...]) -> Tensor:
        stored, expert, first_row = self._places[name]
        start, stop, _ = (index[0] if index else slice(None)).indices(self.shapes[name][0])
        index = (slice(first_row + start, first_row + stop), *index[1:])
        if f"{stored}_scale_inv" not in self._files:
            return self._read_stored(stored, (*expert, *index))
        assert self._fp8_block
        whole: tuple[int | slice, ...] = (*expert, slice(None))
        weight, scales = (self._read_stored(each, whole).float() for each in (stored, f"{stored}_scale_inv"))
        for dim, size in enumerate(self._fp8_block):
            scales = scales.repeat_interleave(size, dim).narrow(dim, 0, weight.shape[dim])
        return (weight * scales).to(torch.bfloat16)[index]

    def _read_stored(self, stored: str, index: tuple[int | slice, ...]) -> Tensor:
        # Opened per tensor, so that the pages it maps are given back at once.
        with safe_open(self._files[stored], "pt") as file:
            part: Tensor = file.get_slice(stored)[index]
            return part


def write_weights(sizes: Mapping[str, int], read: Callable[[str], Tensor], folder: Path, limit: int) -> None:
    """Holds one file's tensors at a time. The tensors' sizes and the limit on a file are in bytes."""
    plan = split_state_dict_into_shards_factory(
        dict(sizes), get_storage_size=int, filename_pattern="model{suffix}.safetensors", max_shard_size=limit
    )
    for file, names in plan.filename_to_tensors.items():
        save_file({name: read(name) for name in names}, folder / file, metadata={"format": "pt"})
    if plan.is_sharded:
        index = {"metadata": plan.metadata, "weight_map": plan.tensor_to_filename}
        (folder / _INDEX).write_text(json.dumps(index, indent=2))
