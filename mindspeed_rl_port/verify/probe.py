"""A worker that also shows its gradients and weights, under their Hugging Face names."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import torch.distributed as dist
from torch import Tensor

from mindspeed_rl_port.engine.worker import Worker
from mindspeed_rl_port.packing.sample import Floats
from mindspeed_rl_port.weights.stream import stream_tensors


class ProbeWorker(Worker):
    """Only rank 0 returns anything."""

    def gradients(self, role: str, choose_sender: Callable[[list[int]], int] = min) -> dict[str, Floats]:
        """Between backward and step. `choose_sender` picks which of a shard's holders is asked."""
        engine = self.engines[role]
        if engine.role.optimizer.use_distributed_optimizer:  # each rank has the sum of its own slice only
            for module in engine.replicas:
                for buffer in module.buffers + module.expert_parallel_buffers:
                    group = buffer.data_parallel_group
                    for bucket in buffer.buckets:
                        own = bucket.grad_data.chunk(group.size())[group.rank()].clone()
                        dist.all_gather_into_tensor(bucket.grad_data, own, group=group)
        grads = [(shard, getattr(shard.tensor, "main_grad", None)) for shard in engine.trained_shards]
        shards = [replace(shard, tensor=grad) for shard, grad in grads if grad is not None]
        return _on_rank_0(stream_tensors(shards, self.device.place, choose_sender=choose_sender))

    def weights(self, role: str) -> dict[str, Floats]:
        """Those that training changes."""
        engine = self.engines[role]
        return _on_rank_0(engine.stream(engine.trained_shards))

    def adapters(self, role: str) -> dict[str, Floats]:
        return _on_rank_0(self.engines[role].adapters())


def _on_rank_0(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Floats]:
    return {name: tensor.float().cpu().numpy().copy() for name, tensor in tensors if dist.get_rank() == 0}
