"""One rank's share of a micro-batch, on the device. It travels through Megatron with the activations."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from numpy.typing import NDArray
from torch import Tensor

from mindspeed_rl_port.attention.blocks import Schedule, schedule_of
from mindspeed_rl_port.attention.delta import DeltaOrder
from mindspeed_rl_port.attention.ring import Ring, RingAttention
from mindspeed_rl_port.attention.ulysses import ulysses
from mindspeed_rl_port.devices.kernel import Merge
from mindspeed_rl_port.devices.select import Device
from mindspeed_rl_port.models.replay import Replay
from mindspeed_rl_port.packing.layout import NONE, Layout
from mindspeed_rl_port.packing.routes import ROUTES
from mindspeed_rl_port.packing.sample import Ints
from mindspeed_rl_port.packing.stream import Stream


@dataclass(kw_only=True, eq=False)
class Packed(PackedSeqParams):  # type: ignore[misc]
    # Not "thd": Megatron would then derive positions itself, assuming its own padding and split.
    qkv_format: str = "sbhd"
    layout: Layout
    tokens: Tensor  # [row]
    positions: Tensor  # [row]
    segments: Tensor  # [row] the segment's number from 1, or 0 for padding
    inputs: dict[str, Tensor]  # [row, ...] on the host: what the samples carry for each token, or 0
    replay: Replay | None  # of the routes among those
    scored_rows: Tensor  # [local output]
    labels: Tensor  # [local output]
    output_slots: Tensor  # [local output] its place among the micro-batch's scored tokens
    num_slots: int
    output_order: Tensor  # [output of the samples] its slot. Samples that start alike use one slot
    num_real: int  # tokens of the whole micro-batch, without any padding
    token_weight: float  # 1 / the real tokens of the whole mini-batch
    temperature: float
    with_entropy: bool  # false in a pass with no loss, where it is NaN
    schedule: Callable[[int | None], Schedule]  # for a window, or for none. Made once, for all layers
    ring: Ring
    ulysses_group: torch.distributed.ProcessGroup
    delta_order: DeltaOrder | None = None  # the first delta net works it out, for all of them

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        window: int | None,
        scale: float,
        merge: Merge,
    ) -> Tensor:
        def over_ring(*inputs: Tensor | None) -> Tensor:
            return RingAttention.apply(*inputs, self.schedule(window), self.ring, scale, merge)

        return ulysses(over_ring, query, key, value, sinks, self.ulysses_group)


def pack(
    stream: Stream, device: Device, temperature: float, token_weight: float, with_entropy: bool
) -> Packed:
    ulysses_group, ring_group = parallel_state.get_hierarchical_context_parallel_groups()
    tensor_size = parallel_state.get_tensor_model_parallel_world_size()
    layout = Layout(stream.lengths, stream.parents, ring_group.size(), ulysses_group.size(), tensor_size)
    sources = layout.sources(parallel_state.get_context_parallel_rank())
    to_device = partial(torch.as_tensor, device=device.place)

    def local(values: Ints, padding: int) -> Ints:
        return np.append(values, padding)[sources]  # NONE is -1, so it picks the appended value

    def local_input(rows: NDArray[Any]) -> Tensor:
        padding = np.zeros((len(stream.tokens) + 1 - len(rows), *rows.shape[1:]), rows.dtype)
        return torch.from_numpy(np.concatenate([rows, padding])[sources])

    segments = np.repeat(np.arange(1, len(stream.lengths) + 1), stream.lengths)
    segments[stream.num_real :] = 0
    is_scored = stream.labels != NONE
    labels, slots = local(stream.labels, NONE), np.cumsum(is_scored) - 1
    scored_rows = np.flatnonzero(labels != NONE)
    inputs = {name: local_input(rows) for name, rows in stream.inputs.items()}
    local_segments = to_device(local(segments, 0))
    return Packed(
        layout=layout,
        tokens=to_device(local(stream.tokens, 0)),
        positions=to_device(local(layout.positions, 0)),
        segments=local_segments,
        inputs=inputs,
        replay=Replay(inputs[ROUTES], local_segments > 0) if ROUTES in inputs else None,
        scored_rows=to_device(scored_rows),
        labels=to_device(labels[scored_rows]),
        output_slots=to_device(local(slots, NONE)[scored_rows]),
        num_slots=int(is_scored.sum()),
        output_order=to_device(slots[stream.outputs]),
        num_real=stream.num_real,
        token_weight=token_weight,
        temperature=temperature,
        with_entropy=with_entropy,
        schedule=cache(partial(schedule_of, layout, ring_rank=ring_group.rank(), device=device.place)),
        ring=Ring(device.kernel, ring_group),
        ulysses_group=ulysses_group,
    )
