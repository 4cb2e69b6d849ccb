"""Ring attention. Keys and values travel while a rank computes, and it holds two ranks' worth at most.

A ring of one rank is attention without context parallelism. Tensors are [rows, heads, dim].
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_rl_port.attention.blocks import Call, Schedule, Total, rows_of
from mindspeed_rl_port.devices.kernel import Kernel, KernelInputs, Merge, check_inputs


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
    """Rows that no block covers, the end padding, get zero output and zero gradient.

    `sinks` [heads] are the scores of one more key, which every query sees and whose value is zero.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        schedule: Schedule,
        ring: Ring,
        scale: float,
        merge: Merge,
    ) -> Tensor:
        outputs, lses = Total(query, schedule.fp32_queries), Total(query[..., 0], True, -torch.inf)
        for calls, keys, values in _steps(schedule, ring, key, value):
            for call in calls:
                rows = call.queries
                block = ring.kernel.forward(_inputs(call, query, keys, values, scale))
                if not call.spans.causal:  # which is a row's first call, with nothing to merge with
                    block = merge(rows_of(outputs.tensor, rows), rows_of(lses.tensor, rows), *block)
                outputs.put(rows, block[0])
                lses.put(rows, block[1])
        output, lse = outputs.tensor, lses.tensor
        if sinks is not None:
            output.mul_((lse - sinks).sigmoid().unsqueeze(-1))
            lse = torch.logaddexp(lse, sinks.float())
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, sinks, output, lse)
        ctx.schedule, ctx.ring, ctx.scale = schedule, ring, scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        query, key, value, sinks, output, lse = ctx.saved_tensors
        grad, schedule, ring = grad.contiguous(), ctx.schedule, ctx.ring
        d_query = Total(query, schedule.fp32_queries)
        receive_grads = None
        for step, (calls, keys, values) in enumerate(_steps(schedule, ring, key, value)):
            d_key, d_value = Total(keys, schedule.fp32_keys), Total(values, schedule.fp32_keys)
            for call in calls:
                rows, blocks = call.queries, _inputs(call, query, keys, values, ctx.scale)
                parts = ring.kernel.backward(blocks, *(rows_of(x, rows) for x in (grad, output, lse)))
                Total.add_each((d_query, d_key, d_value), (rows, call.keys, call.keys), parts)
            # Other ranks' gradients of a rank's keys follow them round the ring, and end at home.
            if receive_grads:
                _add((d_key.tensor, d_value.tensor), receive_grads())
            if step:
                receive_grads = ring.pass_on(d_key.tensor, d_value.tensor)
            else:
                at_home = d_key.tensor, d_value.tensor
        if receive_grads:
            _add(at_home, receive_grads())
        if schedule.halo:
            at_home = schedule.halo.give_back(*at_home, ring.group)
        d_sinks = None
        if ctx.needs_input_grad[3]:
            d_sinks = -((sinks - lse).exp() * (grad * output).sum(-1, dtype=torch.float32)).sum(0)
        grads = (total.to(query.dtype) for total in (d_query.tensor, *at_home))
        return *grads, d_sinks, None, None, None, None


def _steps(
    schedule: Schedule, ring: Ring, key: Tensor, value: Tensor
) -> Iterator[tuple[list[Call], Tensor, Tensor]]:
    """Each step's calls, with the keys and values that they read. The next step's travel meanwhile."""
    if schedule.halo:  # backward fetches it again, so that no layer keeps other ranks' rows
        key, value = schedule.halo.fetch(key, value, ring.group)
    for step, calls in enumerate(schedule.steps, start=1):
        receive = ring.pass_on(key, value) if step < len(schedule.steps) else None
        yield calls, key, value
        if receive:
            key, value = receive()


def _inputs(call: Call, query: Tensor, key: Tensor, value: Tensor, scale: float) -> KernelInputs:
    inputs = rows_of(query, call.queries), rows_of(key, call.keys), rows_of(value, call.keys)
    blocks = KernelInputs(*inputs, call.spans, scale)
    check_inputs(blocks)
    return blocks


def _add(totals: Iterable[Tensor], parts: Iterable[Tensor]) -> None:
    for total, part in zip(totals, parts, strict=True):
        total.add_(part)
