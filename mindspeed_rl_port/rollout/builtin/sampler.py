"""The built-in sampler: transformers' model code over our own cache, with a whole replica on each rank."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.devices.matmul import multiplying_dtype
from mindspeed_rl_port.devices.memory import room_bytes
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.families import shape_of
from mindspeed_rl_port.memory.working_sizes import CACHE_BYTES, MOST_ROWS
from mindspeed_rl_port.rollout.backend import Assignment, Progress
from mindspeed_rl_port.rollout.builtin.batch import Batch
from mindspeed_rl_port.rollout.builtin.lean_model import LeanModel
from mindspeed_rl_port.weights.source import WeightSource


class Sampler:
    """A back end that holds its replica only while it is awake, and its cache only during a round."""

    def __init__(self, source: WeightSource, config: Config, place: torch.device) -> None:
        self._source, self._settings, self._place = source, config.generate, place
        self._dtype, self._sample_tokens = getattr(torch, config.generate.dtype), config.max_sample_tokens
        self._model: LeanModel | None = None
        self._batch: Batch | None = None
        self._stop_ids: Sequence[int] = ()
        self._check_room()  # before the long wait for the training weights

    def load(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        if self._model is None:
            self._check_room()
            self._model = LeanModel(self._source.config, self._dtype, self._place)
        self._model.load(tensors)

    def add(self, assignments: Sequence[Assignment], stop_ids: Sequence[int]) -> None:
        self._stop_ids = () if self._settings.sampling_config.ignore_eos else stop_ids
        self._batch = self._batch or self._new_batch()
        self._batch.waiting.extend(assignments)

    def step(self) -> dict[int, Progress]:
        return self._batch.step(self._stop_ids) if self._batch else {}

    def abort(self) -> dict[int, Progress]:
        batch, self._batch = self._batch, None
        return batch.unfinished() if batch else {}

    def sleep(self) -> None:
        self.close()

    def close(self) -> None:
        self._model = self._batch = None

    def _new_batch(self) -> Batch:
        """The cache has room for so many of the longest samples, and holds more that are short or alike."""
        assert self._model is not None
        shape, stated = shape_of(self._source.config.to_dict()), self._settings.max_num_seqs
        token_values = shape.layers * shape.cached_values(1, in_vllm=False)
        sample_bytes = token_values * self._model.cache_dtype.itemsize * self._sample_tokens
        samples = stated or min(max(CACHE_BYTES // sample_bytes, 1), MOST_ROWS)
        return Batch(self._model, self._settings, stated or MOST_ROWS, samples * self._sample_tokens)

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
