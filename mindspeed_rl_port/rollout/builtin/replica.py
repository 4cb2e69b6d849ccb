"""The built-in sampler as a back end: it holds its replica only while it is awake."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from mindspeed_rl_port.config.schema.generation import GenerateConfig
from mindspeed_rl_port.devices.matmul import multiplying_dtype
from mindspeed_rl_port.devices.memory import room_bytes
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.rollout.builtin.sampler import Sampler
from mindspeed_rl_port.rollout.requests import Completion, Request
from mindspeed_rl_port.weights.source import WeightSource


class Replica:
    def __init__(self, source: WeightSource, settings: GenerateConfig, place: torch.device) -> None:
        self._source, self._settings, self._place = source, settings, place
        self._sampler: Sampler | None = None
        self._check_room()  # before the long wait for the training weights

    def load(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        if self._sampler is None:
            self._check_room()
            self._sampler = Sampler(self._source.config, self._settings, self._place)
        self._sampler.load(tensors)

    def generate(self, requests: Sequence[Request], stop_ids: Sequence[int]) -> list[Completion]:
        assert self._sampler is not None
        return self._sampler.generate(requests, stop_ids)

    def sleep(self) -> None:
        self.close()

    def close(self) -> None:
        self._sampler = None

    def _check_room(self) -> None:
        weights = sum(map(math.prod, self._source.shapes.values()))
        dtype = multiplying_dtype(getattr(torch, self._settings.dtype), self._place)
        needed, room = weights * dtype.itemsize, room_bytes(self._place)
        if needed > room:
            raise UserError(
                f"The built-in sampler needs a whole replica on each rank, {needed / 2**30:.1f} GiB, "
                f"and a rank has room for {room / 2**30:.1f} GiB. vLLM can split it: install vLLM "
                "(docs/rollout.md), and set generate_config.backend=vllm and infer_tensor_parallel_size. "
                "offload_train_optimizer and offload_train_grad make room too."
            )
