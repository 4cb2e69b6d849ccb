"""Ring attention. Keys and values travel while a rank computes, and it holds two ranks' worth at most.

A ring of one rank is attention without context parallelism. Tensors are [rows, heads, dim].
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_rl_port.attention.blocks import Call, accumulate, merge
from mindspeed_rl_port.devices.kernel import Kernel, KernelInputs, check_inputs


@dataclass(frozen=True)
class Ring:
    kernel: Kernel
    group: dist.ProcessGroup

    def pass_on(self, *tensors: Tensor) -> Callable[[], tuple[Tensor, ...]]:
        """Start sending to the next rank. The result waits for the previous rank's tensors."""
        rank, size = self.group.rank(), self.group.size()
        outgoing = torch.stack(tensors)
        incoming = torch.empty_like(outgoing)
        transfers = dist.batch_isend_irecv(
            [
                dist.P2POp(dist.isend, outgoing, group=self.group, group_peer=(rank + 1) % size),
                dist.P2POp(dist.irecv, incoming, group=self.group, group_peer=(rank - 1) % size),
            ]
        )

        def wait() -> tuple[Tensor, ...]:
            for transfer in transfers:
                transfer.wait()
            return incoming.unbind()

        return wait


class RingAttention(torch.autograd.Function):
    """Rows that no block covers, the end padding, get zero output and zero gradient."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, steps: list[list[Call]], ring: Ring, scale: float
    ) -> Tensor:
        output = query.new_zeros(query.shape, dtype=torch.float32)
        lse = output.new_full(query.shape[:2], -torch.inf)
        held = (key, value)
        for step, calls in enumerate(steps, start=1):
            receive = ring.pass_on(*held) if step < len(steps) else None
            for call in calls:
                rows, keys = call.queries, call.keys
                blocks = KernelInputs(query[rows], held[0][keys], held[1][keys], call.spans, scale)
                check_inputs(blocks)
                block_output, block_lse = ring.kernel.forward(blocks)
                if call.spans.causal:  # always the first call, so there is nothing to merge with
                    output[rows], lse[rows] = block_output, block_lse
                else:
                    merge(output, lse, rows, block_output, block_lse)
            if receive:
                held = receive()  # type: ignore[assignment]
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, output, lse)
        ctx.steps, ctx.ring, ctx.scale = steps, ring, scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        query, key, value, output, lse = ctx.saved_tensors
        grad = grad.contiguous()
        d_query = query.new_zeros(query.shape, dtype=torch.float32)
        held = (key, value)
        at_home = key.new_zeros((2, *key.shape), dtype=torch.float32)
        receive_grads = None
        for step, calls in enumerate(ctx.steps, start=1):
            receive = ctx.ring.pass_on(*held) if step < len(ctx.steps) else None
            d_key, d_value = at_home if step == 1 else torch.zeros_like(at_home)
            for call in calls:
                rows, keys = call.queries, call.keys
                blocks = KernelInputs(query[rows], held[0][keys], held[1][keys], call.spans, ctx.scale)
                check_inputs(blocks)
                parts = ctx.ring.kernel.backward(blocks, grad[rows], output[rows], lse[rows])
                accumulate(d_query, rows, parts[0])
                accumulate(d_key, keys, parts[1])
                accumulate(d_value, keys, parts[2])
            # Other ranks' gradients of a rank's keys follow them round the ring, and end at home.
            if receive_grads:
                _add((d_key, d_value), receive_grads())
            if step > 1:
                receive_grads = ctx.ring.pass_on(d_key, d_value)
            if receive:
                held = receive()
        if receive_grads:
            _add(at_home, receive_grads())
        return *(total.to(query.dtype) for total in (d_query, *at_home)), None, None, None


def _add(totals: Iterable[Tensor], parts: Iterable[Tensor]) -> None:
    for total, part in zip(totals, parts, strict=True):
        total.add_(part)
