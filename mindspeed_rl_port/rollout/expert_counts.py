"""How many tokens each expert gets during rollout, in the format that an expert map is made from."""

import itertools
import json
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_rl_port.errors import RunError
from mindspeed_rl_port.families.shape import Shape
from mindspeed_rl_port.storage.files import write_atomically


class ExpertCounts:
    def __init__(self, folder: str, shape: Shape, kind: str) -> None:
        size = (shape.layers - shape.dense_layers, shape.experts)
        self._new = torch.zeros(size, dtype=torch.int32, device=kind)
        self._total = torch.zeros(size, dtype=torch.int64)
        # Each start has a file of its own, so a resumed run adds to the earlier counts.
        paths = (Path(folder).expanduser() / f"counts_{number}.json" for number in itertools.count())
        self._path = next(path for path in paths if not path.exists())

    def record(self, layer: int, experts: Tensor) -> None:
        """Runs in every layer of every step, so it never waits for the device."""
        ids = experts.flatten()
        self._new[layer].index_add_(0, ids, torch.ones_like(ids, dtype=self._new.dtype))

    def save(self) -> None:
        """All ranks call this together, and the first writes their sum."""
        new = self._new.long()
        self._new.zero_()
        dist.all_reduce(new)
        if dist.get_rank() != 0:
            return
        self._total += new.cpu()
        counts = {layer: dict(enumerate(row)) for layer, row in enumerate(self._total.tolist())}
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._path, json.dumps(counts).encode(), self._path.with_suffix(".partial"))
        except OSError as error:
            raise RunError(
                f"Cannot write {self._path}: {error.strerror}. "
                "Set generate_config.expert_counts_path to a folder that can be written."
            ) from error
