"""The built-in sampler: transformers' model code over our own cache, with a whole replica on each rank."""

import math
from collections.abc import Collection, Iterable, Sequence

import torch
from torch import Tensor

from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.devices.matmul import multiplying_dtype
from mindspeed_rl_port.devices.memory import room_bytes
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.rollout.backend import DECODING_STEPS, Assignment, Progress
from mindspeed_rl_port.rollout.builtin.batch import RunningBatch
from mindspeed_rl_port.rollout.builtin.lean_model import LeanModel
from mindspeed_rl_port.rollout.stops import Stops
from mindspeed_rl_port.weights.source import WeightSource


class Sampler:
    """A back end that holds its replica only while it is awake, and its cache only during a round.

    With LoRA it keeps the frozen base, which waits on the host while it sleeps.
    """

    def __init__(self, source: WeightSource, config: Config, place: torch.device) -> None:
        self._source, self._config, self._place = source, config, place
        self._dtype = getattr(torch, config.generate.dtype)
        self._stops = Stops(config)
        self._model: LeanModel | None = None
        self._batch: RunningBatch | None = None
        self.has_base = False
        self._check_room()  # before the long wait for the training weights

    def load(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        if self.has_base:
            self.close()
        if self._model is None:
            self._check_room()
            self._model = LeanModel(self._source.config, self._config.actor.lora, self._dtype, self._place)
            if self._config.rl.routing_replay:
                self._model.record_routes()
        self._model.load(tensors)
        self.has_base = self._config.actor.has_adapters

    def load_adapters(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        assert self._model is not None and self.has_base
        self._batch = None
        self._model.load_adapters(tensors)

    def step(
        self, assignments: Sequence[Assignment], stop_ids: Sequence[int], steps: int = DECODING_STEPS
    ) -> dict[int, Progress]:
        assert self._model is not None
        self._batch = self._batch or RunningBatch(self._model, self._config, self._stops)
        return self._batch.step(assignments, stop_ids, steps)

    def unfinished(self) -> dict[int, Progress]:
        return self._batch.unfinished() if self._batch else {}

    def withdraw(self, tickets: Collection[int], episodes: Collection[int]) -> None:
        if self._batch:
            self._batch.withdraw(tickets, episodes)

    def abort(self) -> dict[int, Progress]:
        unfinished, self._batch = self.unfinished(), None
        return unfinished

    def sleep(self) -> None:
        if self._model is not None and self.has_base:
            self._batch = None
            self._model.leave_device()
        else:
            self.close()

    def close(self) -> None:
        self._model, self._batch, self.has_base = None, None, False

    def _check_room(self) -> None:
        weights = sum(map(math.prod, self._source.shapes.values()))
        needed, room = weights * multiplying_dtype(self._dtype, self._place).itemsize, room_bytes(self._place)
        if needed > room:
            raise UserError(
                f"The built-in sampler needs a whole replica on each rank, {needed / 2**30:.1f} GiB, "
                f"and a rank has room for {room / 2**30:.1f} GiB. vLLM can split it: install vLLM "
                "(docs/rollout.md), and set generate_config.backend=vllm and infer_tensor_parallel_size. "
                "offload_train_optimizer and offload_train_grad make room too."
            )
