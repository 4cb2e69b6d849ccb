"""Read and write safetensors folders a tensor at a time."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.families.shape import Fields, Shape
from mindspeed_rl_port.families.tensors import Stack
from mindspeed_rl_port.models.architecture import stack_of, unstacked
from mindspeed_rl_port.weights import mxfp4

Read = Callable[[str], Tensor]
TEXT_PREFIX = "model.language_model."  # in a model that also has a vision tower. We leave out its second part
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


class _Place(NamedTuple):
    """Where a tensor lies."""

    stored: str
    stack: Stack | None = None
    expert: int = 0


def fp8_block_of(fields: Fields) -> tuple[int, ...] | None:
    return tuple((fields.get("quantization_config") or {}).get("weight_block_size") or ()) or None


def text_name(stored: str) -> str:
    return stored.replace(TEXT_PREFIX, "model.")


def nested_name(name: str) -> str:
    return TEXT_PREFIX + name.removeprefix("model.") if name.startswith("model.") else name


class WeightFiles:
    """The tensors of a Hugging Face folder, with each expert apart. A folder with no weights has no names."""

    def __init__(
        self, folder: Path, fp8_block: tuple[int, ...] | None = None, family: type[Shape] = Shape
    ) -> None:
        self._fp8_block, self._family = fp8_block, family
        self._files: dict[str, Path] = {}
        self._places: dict[str, _Place] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.carried: dict[str, tuple[int, ...]] = {}  # the shapes of those that we only pass on
        self.in_fp32: set[str] = set()
        self.is_nested = self.is_stacked = False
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
                        header = file.get_slice(stored)
                        self._add(stored, tuple(header.get_shape()), header.get_dtype())
        except (OSError, SafetensorError, ValueError, KeyError) as error:
            raise UserError(f"{path} cannot be read ({error}). Download or copy it again.") from error

    def _add(self, stored: str, shape: tuple[int, ...], dtype: str) -> None:
        places = {}
        if self._family.reads_mxfp4 and stored.endswith(mxfp4.SCALES):
            return
        if self._family.reads_mxfp4 and stored.endswith(mxfp4.BLOCKS):
            experts, rows, blocks, pairs = shape
            stored, shape = stored.removesuffix(mxfp4.BLOCKS), (experts, 2 * blocks * pairs, rows)
        if stored.startswith(self._family.carried):
            if not stored.endswith("_scale_inv"):
                self.carried[stored], places[stored] = shape, _Place(stored)
        elif stack := stack_of(stored, self._family.stacks):
            self.is_stacked, outline = True, torch.empty(shape[1:], device="meta")
            for expert in range(shape[0]):
                for name, view in unstacked(text_name(stored), stack, expert, outline).items():
                    self.shapes[name], places[name] = tuple(view.shape), _Place(stored, stack, expert)
        else:
            self.is_nested |= stored.startswith(TEXT_PREFIX)
            self.shapes[text_name(stored)], places[text_name(stored)] = shape, _Place(stored)
        self._places |= places
        self.in_fp32.update(places if dtype == "F32" else ())

    def read(self, name: str, index: tuple[slice, ...]) -> Tensor:
        stored, stack, expert = self._places[name]
        if stack:
            return unstacked(text_name(stored), stack, expert, self._read_whole(stored, expert))[name][index]
        if f"{stored}_scale_inv" in self._files:
            return self._read_whole(stored, slice(None))[index]
        return self._read_stored(stored, index or (slice(None),))

    def _read_whole(self, stored: str, expert: int | slice) -> Tensor:
        """One expert of a stack, or all of another tensor."""
        if stored + mxfp4.BLOCKS in self._files:
            return self._read_mxfp4(stored, expert).T  # the packed form is not transposed
        weight = self._read_stored(stored, (expert,))
        if f"{stored}_scale_inv" not in self._files:
            return weight
        assert self._fp8_block
        scales = self._read_stored(f"{stored}_scale_inv", (expert,)).float()
        for dim, size in enumerate(self._fp8_block, -2):
            scales = scales.repeat_interleave(size, dim).narrow(dim, 0, weight.shape[dim])
        return (weight.float() * scales).to(torch.bfloat16)

    def _read_mxfp4(self, stored: str, expert: int | slice) -> Tensor:
        names = stored + mxfp4.BLOCKS, stored + mxfp4.SCALES
        parts = [self._read_stored(name, (expert,)) for name in names if name in self._files]
        if [part.dtype for part in parts] != [torch.uint8] * 2 or parts[0].shape[:2] != parts[1].shape:
            raise UserError(
                f"{self._files[names[0]]}: {names[0]} needs {names[1]}, with a byte for each of its blocks. "
                "Download or copy the model again."
            )
        return mxfp4.unpacked(*parts)

    def _read_stored(self, stored: str, index: tuple[int | slice, ...]) -> Tensor:
        # Opened per tensor, so that the pages it maps are given back at once.
        with safe_open(self._files[stored], "pt") as file:
            part: Tensor = file.get_slice(stored)[index]
            return part


def write_weights(sizes: Mapping[str, int], read: Read, folder: Path, limit: int) -> None:
    """Holds one file's tensors at a time. The tensors' sizes and the limit on a file are in bytes."""
    plan = split_state_dict_into_shards_factory(
        dict(sizes), get_storage_size=int, filename_pattern="model{suffix}.safetensors", max_shard_size=limit
    )
    for file, names in plan.filename_to_tensors.items():
        save_file({name: read(name) for name in names}, folder / file, metadata={"format": "pt"})
    if plan.is_sharded:
        index = {"metadata": plan.metadata, "weight_map": plan.tensor_to_filename}
        (folder / _INDEX).write_text(json.dumps(index, indent=2))
