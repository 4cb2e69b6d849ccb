"""Read and write safetensors folders a tensor at a time."""

import json
from collections.abc import Iterable
from pathlib import Path

import torch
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


def write_weights(tensors: Iterable[tuple[str, Tensor]], folder: Path, file_bytes: int) -> None:
    """Holds one file's tensors at a time."""
    files: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    pending_bytes = total_bytes = 0

    def flush() -> None:
        save_file(pending, folder / f"{len(files)}.partial", metadata={"format": "pt"})
        files.append(list(pending))
        pending.clear()

    for name, tensor in tensors:
        if pending and pending_bytes + tensor.nbytes > file_bytes:
            flush()
            pending_bytes = 0
        pending[name] = tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
        pending_bytes += tensor.nbytes
        total_bytes += tensor.nbytes
    flush()

    weight_map = {}
    for number, names in enumerate(files):
        file_name = f"model-{number + 1:05d}-of-{len(files):05d}.safetensors" if len(files) > 1 else _SINGLE
        (folder / f"{number}.partial").rename(folder / file_name)
        weight_map.update(dict.fromkeys(names, file_name))
    if len(files) > 1:
        index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        (folder / _INDEX).write_text(json.dumps(index, indent=2))
