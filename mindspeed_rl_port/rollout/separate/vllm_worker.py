"""What runs in the workers that vLLM starts for a separate sampler. They import this before their model."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

from torch import Tensor

from mindspeed_rl_port.devices.vllm_platform import check_addresses, register_loader
from mindspeed_rl_port.rollout.separate.vllm_gloo import register_gloo_transfer
from mindspeed_rl_port.rollout.vllm_adapters import on_host, save_adapters

register_loader()
register_gloo_transfer()


class _Inbox:
    """Takes the model's place as the target of a transfer."""

    def __init__(self, keeps: bool) -> None:
        self.keeps = keeps
        self.tensors: dict[str, Tensor] = {}

    def load_weights(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        if self.keeps:
            self.tensors |= on_host(tensors)


class WorkerExtension:
    """vLLM adds these methods to its worker. Its own transfer fills only a model's weights."""

    parallel_config: Any
    weight_transfer_engine: Any
    model_runner: Any

    @cached_property
    def _adapter_inbox(self) -> _Inbox:
        """An engine's workers share a node, so the first writes for all."""
        return _Inbox(keeps=self.parallel_config.rank == self.parallel_config.data_parallel_index == 0)

    def check_weight_addresses(self) -> None:
        check_addresses(self.model_runner.get_model())

    def receive_adapters(self, update_info: dict[str, Any]) -> None:
        transfer = self.weight_transfer_engine
        transfer.set_weight_update_target(self._adapter_inbox, transfer.model_config)
        transfer.update_weights(update_info)
        transfer.reset_weight_update_target()

    def save_received_adapters(self, folder: str) -> None:
        inbox = self._adapter_inbox
        if inbox.keeps:
            save_adapters(inbox.tensors, folder)
            inbox.tensors = {}
