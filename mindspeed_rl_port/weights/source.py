"""Where a role's first weights come from, and how a worker reads them."""

import hashlib
import re
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from mindspeed_rl_port.families import family_of
from mindspeed_rl_port.families.shape import Shape
from mindspeed_rl_port.models.architecture import VALUE_HEAD, Shapes
from mindspeed_rl_port.models.shards import Reader
from mindspeed_rl_port.weights.adapter import EMBEDDING, HEAD, Adapter
from mindspeed_rl_port.weights.locations import SMALL_FILES, WEIGHT_FILES, locate, locate_adapter
from mindspeed_rl_port.weights.per_rank import PerRankFiles
from mindspeed_rl_port.weights.safetensors import WeightFiles, fp8_block_of
from mindspeed_rl_port.weights.stored_form import StoredForm
from mindspeed_rl_port.weights.torch_dist import ShardedFiles

_FINGERPRINT_ROWS = 8


class LoadedAdapter(NamedTuple):
    """The adapter that `load` names."""

    location: str
    shapes: Shapes  # that it may change
    merged: bool
    unties: bool  # the base has one tensor for its embedding and its head, and the adapted model has two

    def open(self) -> Adapter:
        return Adapter(locate_adapter(self.location), self.shapes)


@dataclass(frozen=True)
class WeightSource:
    location: str  # a hub id has its commit, so a node with a cache of its own fetches the same weights
    fields: Mapping[str, Any]  # its config.json, as it was written
    config: PreTrainedConfig
    shapes: Shapes
    drawn: Mapping[str, float]  # tensors that no file holds, with the deviation to draw them at
    seed: int
    notices: list[str]
    checkpoint: Path | None = None  # a role's folder in one of ours, which the weights then come from
    per_rank: tuple[Path, bool] | None = None  # a per-rank checkpoint, and the role's moe_tp_extend_ep
    adapter: Callable[[], Reader] | None = None  # opens the LoRA adapters that training goes on from
    loaded: LoadedAdapter | None = None  # with one, `location`, `checkpoint` and `per_rank` are its base's
    resumed: Path | None = None  # with LoRA, the role's folder in the checkpoint that the run goes on from

    @property
    def fp8_block(self) -> tuple[int, ...] | None:
        return fp8_block_of(self.fields)

    @property
    def family(self) -> type[Shape]:
        return family_of(self.config.model_type)

    def stored_form(self) -> StoredForm:
        """A value head's model is exported as the text model alone."""
        if VALUE_HEAD in self.shapes or self.per_rank or not self.family.carried:
            return StoredForm(self.family)
        return StoredForm(self.family, locate(self.location, WEIGHT_FILES + SMALL_FILES))

    def reader(self) -> Reader:
        base = self._base_reader()
        return self.loaded.open().over(base, self.loaded.merged) if self.loaded else base

    def rounding_warning(self) -> str | None:
        return self.loaded.open().rounding_warning(self._base_reader()) if self.loaded else None

    def fingerprint(self) -> str:
        """Of the base, from each kind of tensor, since a merged adapter may have changed only one kind."""
        kinds: dict[str, list[str]] = {}
        for name in sorted(name for name in self.shapes if name.startswith("model.")):
            kinds.setdefault(re.sub(r"\d+", "", name), []).append(name)
        digest, read = hashlib.sha256(), self._base_reader()
        for name in (names[at] for names in kinds.values() for at in (0, len(names) // 2, -1)):
            digest.update(read(name, (slice(0, _FINGERPRINT_ROWS),)).float().numpy().tobytes())
        return digest.hexdigest()[:32]

    def _base_reader(self) -> Reader:
        files: ShardedFiles | PerRankFiles | WeightFiles
        if self.checkpoint:
            files = ShardedFiles(self.checkpoint)
        elif self.per_rank:
            files = PerRankFiles(*self.per_rank, self.config, self.shapes)
        else:
            files = WeightFiles(
                locate(self.location, WEIGHT_FILES + SMALL_FILES), self.fp8_block, self.family
            )

        def read(name: str, index: tuple[slice, ...]) -> Tensor:
            name = EMBEDDING if name == HEAD and self.loaded and self.loaded.unties else name
            return self._draw(name)[index] if name in self.drawn else files.read(name, index)

        return read

    def _draw(self, name: str) -> Tensor:
        """Drawn whole from the seed and the name, so that every layout gets the same values."""
        shape = self.shapes[name]
        if len(shape) == 1:
            return torch.full(shape, float(self.family.starts_at_one(name)))
        generator = torch.Generator().manual_seed(zlib.crc32(f"{self.seed} {name}".encode()))
        return torch.randn(shape, generator=generator) * self.drawn[name]
