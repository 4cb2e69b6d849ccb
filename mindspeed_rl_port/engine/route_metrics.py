"""How often the trainer's routers would have chosen other experts than the sampler's."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from mindspeed_rl_port.models.packed import Packed
from mindspeed_rl_port.packing.sample import Sample


def route_metrics(micro_batches: Sequence[Sequence[Sample]], packs: Sequence[Packed]) -> dict[str, Tensor]:
    """This replica's part of the means over scored tokens. All its ranks call it, after their passes."""
    replays = [(packed, packed.replay) for packed in packs if packed.replay]
    if not replays:
        return {}
    counts = torch.cat([_by_output(packed, replay.differing) for packed, replay in replays])
    # The other ranks hold other rows, or other layers.
    dist.all_reduce(counts, group=parallel_state.get_tensor_and_context_parallel_group())
    dist.all_reduce(counts, group=parallel_state.get_pipeline_model_parallel_group())
    shares = np.concatenate([sample.targets["share"] for samples in micro_batches for sample in samples])
    share = torch.as_tensor(shares, device=counts.device)
    return {
        "routing/differing_tokens": (share * (counts > 0)).sum(),
        "routing/differing_layers": (share * counts).sum() / replays[0][1].layers,
    }


def _by_output(packed: Packed, by_row: Tensor) -> Tensor:
    own = by_row[packed.scored_rows].float()
    return own.new_zeros(packed.num_slots).index_copy(0, packed.output_slots, own)[packed.output_order]
