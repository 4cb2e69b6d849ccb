"""Which parts of an engine's training state are on the device: "param", "grad" and "optimizer"."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mindspeed_rl_port.compat.replacing import replacing
from mindspeed_rl_port.devices.memory import keep_activations_on_host
from mindspeed_rl_port.engine.engine import Engine
from mindspeed_rl_port.engine.optimizer import take_step
from mindspeed_rl_port.memory.working_sizes import SWAP_ELEMENTS, in_buckets

PARTS = ("param", "grad", "optimizer")


class Offloader:
    def __init__(self, engine: Engine) -> None:
        self.engine, self._host_copy = engine, engine.host_copy
        self.has_gradient = False  # true between backward and step
        self._swaps = engine.role.optimizer.swap_optimizer
        self.unswapped_parts = ("param", "grad") if self._swaps else PARTS
        self._adams = list(dict.fromkeys(master.adam for master in engine.masters.values()))
        self._fp32_copies = [
            master.values for weight, master in engine.masters.items() if weight.dtype != torch.float32
        ]
        if engine.role.layout.swap_attention:
            for layer in (layer for chunk in engine.chunks for layer in chunk.decoder.layers):
                keep_activations_on_host(layer.self_attention)
        self.swap_out()

    def move_to_device(self, *parts: str) -> Engine:
        for part in parts:
            self._host_copy.move_to_device(self._tensors(part))
        return self.engine

    def move_to_host(self, *parts: str) -> None:
        if "param" in parts and self.engine.role.optimizer.overlap_param_gather:
            # A forward pass starts each next bucket's gather early, so one may still be writing.
            for module in self.engine.replicas:
                for group in module.bucket_groups + module.expert_parallel_bucket_groups:
                    if group.param_gather_handle is not None:
                        group.start_param_sync(force_sync=True)  # only waits
        for part in parts:
            self._host_copy.move_to_host(self._tensors(part), keep_values=part != "grad" or self.has_gradient)

    def swap_out(self) -> None:
        """Under swap_optimizer, the host is where the optimizer's state belongs."""
        if self._swaps:
            self.move_to_host("optimizer")

    def step(self, lr: float) -> float:
        """Leaves the master weights on the device, until `swap_out`."""
        self.has_gradient = False
        self.move_to_device(*self.unswapped_parts)
        with ExitStack() as patches:
            if self._swaps:
                self._host_copy.move_to_device(self._fp32_copies)
                # Megatron's step clips the gradients and then calls Adam's, with no hook in between.
                for adam in self._adams:
                    in_slices = partial(self._step_in_slices, adam, adam.step)
                    patches.enter_context(replacing(adam, step=in_slices))
            return take_step(self.engine.optimizer, self.engine.role, lr)

    def _step_in_slices(self, adam: torch.optim.Optimizer, step: Any) -> None:
        """Only one slice's moments are on the device at a time."""
        for group in list(adam.param_groups):
            view = group
            for weights in in_buckets(((w, w.numel()) for w in group["params"]), SWAP_ELEMENTS):
                view = group | {"params": weights}  # a copy, since fused Adams count steps in the group
                self._host_copy.move_to_device(_moments(adam, weights))
                with replacing(adam, param_groups=[view]):
                    step()
                self._host_copy.move_to_host(_moments(adam, weights))
            group.update(view, params=group["params"])

    def _tensors(self, part: str) -> Iterator[Tensor]:
        if part == "param":
            yield from (weight for chunk in self.engine.chunks for weight in chunk.parameters())
        elif part == "grad":
            for module in self.engine.replicas:
                yield from (buffer.grad_data for buffer in module.buffers + module.expert_parallel_buffers)
        else:
            yield from self._fp32_copies
            yield from (moment for adam in self._adams for moment in _moments(adam, list(adam.state)))


def _moments(adam: torch.optim.Optimizer, weights: Iterable[Tensor]) -> list[Tensor]:
    values = (value for weight in weights for value in adam.state.get(weight, {}).values())
    return [value for value in values if isinstance(value, Tensor) and value.dim()]
