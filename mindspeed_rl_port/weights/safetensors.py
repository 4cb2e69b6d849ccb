"""Read and write safetensors folders a tensor at a time."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from mindspeed_rl_port.errors import UserError

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


class WeightFiles:
    """The tensors of a Hugging Face folder. A folder with no weights has no names."""

    def __init__(self, folder: Path, fp8_block: tuple[int, ...] | None = None) -> None:
        self._fp8_block = fp8_block
        self._files: dict[str, Path] = {}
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
                    for name in file.keys():  # noqa: SIM118
                        self._files[name] = path
                        self.shapes[name] = tuple(file.get_slice(name).get_shape())
        except (OSError, SafetensorError, ValueError, KeyError) as error:
            raise UserError(f"{path} cannot be read ({error}). Download or copy it again.") from error

    def read(self, name: str, index: tuple[slice, ...]) -> Tensor:
        # Opened per tensor, so that the pages it maps are given back at once.
        with safe_open(self._files[name], "pt") as file:
            if f"{name}_scale_inv" not in self._files:
                part: Tensor = file.get_slice(name)[index]
                return part
            weight: Tensor = file.get_tensor(name).float()
        assert self._fp8_block
        scales = self.read(f"{name}_scale_inv", (slice(None),))
        for dim, size in enumerate(self._fp8_block):
            scales = scales.repeat_interleave(size, dim).narrow(dim, 0, weight.shape[dim])
        return (weight * scales).to(torch.bfloat16)[index]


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
