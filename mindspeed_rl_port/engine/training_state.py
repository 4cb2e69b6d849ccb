"""What a checkpoint holds of an engine, and how it is restored.

Weights and Adam's moments are stored as blocks of the Hugging Face tensors, so they record no layout. A
bf16 weight is its fp32 master rounded, so only the master is stored. With LoRA the frozen base is left out.
"""

import zlib
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from torch import Tensor

from mindspeed_rl_port.engine.engine import Engine
from mindspeed_rl_port.engine.optimizer import Master
from mindspeed_rl_port.models.shards import Shard
from mindspeed_rl_port.weights.torch_dist import OPTIMIZER_PREFIX, Block, ShardedFiles

_MOMENTS = ("exp_avg", "exp_avg_sq")


@torch.no_grad()
def blocks_to_save(engine: Engine, with_optimizer: bool) -> list[Block]:
    """Views of the live state."""
    blocks: list[Block] = []
    for shard in engine.trained_shards:
        if not shard.tensor.requires_grad:
            blocks += _blocks(shard, shard.tensor)
        elif master := engine.masters.get(shard.tensor):
            # Without the optimizer the model's own weights serve, so that no rounded copy is held.
            own_weights = shard.tensor.view(-1).narrow(0, master.start, master.values.numel())
            blocks += _state_blocks(engine, shard, master.values if with_optimizer else own_weights, master)
            for moment in _MOMENTS if with_optimizer else ():
                values = master.adam.state[master.values][moment]
                blocks += _state_blocks(engine, shard, values, master, f"{OPTIMIZER_PREFIX}{moment}.")
    return blocks


@torch.no_grad()
def restore_optimizer(engine: Engine, folder: Path, steps: int) -> None:
    """The model's own weights came from the same folder, as it was built."""
    files = ShardedFiles(folder)
    for shard in engine.trained_shards:
        if not (master := engine.masters.get(shard.tensor)):
            continue
        state = master.adam.state[master.values]
        state.update({moment: torch.zeros_like(master.values) for moment in _MOMENTS})
        targets = {f"{OPTIMIZER_PREFIX}{moment}.": state[moment] for moment in _MOMENTS}
        if shard.tensor.dtype != master.values.dtype:
            targets[""] = master.values
        for prefix, target in targets.items():
            for block in _state_blocks(engine, shard, target, master, prefix):
                block.values.copy_(files.read(block.name, block.slices))
        if engine.role.optimizer.swap_optimizer:
            engine.host_copy.move_to_host(state[moment] for moment in _MOMENTS)
        # torch counts steps in a tensor for each weight, which they must not share.
        if isinstance(master.adam, torch.optim.Adam | torch.optim.AdamW):
            on_device = master.adam.defaults["fused"] or master.adam.defaults["capturable"]
            state["step"] = torch.tensor(float(steps), device=master.values.device if on_device else "cpu")
        else:  # Transformer Engine and Apex count in each group
            for group in master.adam.param_groups:
                group["step"] = steps


def seed_dropout(engine: Engine, run_seed: int, iteration: int) -> None:
    """Masks then follow from the iteration, so there is no generator state to save."""
    replica = dist.get_rank() // engine.role.layout.tensor_model_parallel_size  # TP peers drop the same units
    seed = zlib.crc32(f"{run_seed} {iteration} {replica}".encode())
    tensor_parallel.model_parallel_cuda_manual_seed(seed)


def _state_blocks(
    engine: Engine, shard: Shard, state: Tensor, master: Master, prefix: str = ""
) -> Iterator[Block]:
    """`state` has a value for each of the master's, on the device or swapped out."""
    for start, values in engine.host_copy.runs_of_values(state.detach()):
        yield from _blocks(shard, values, master.start + start, prefix)


def _blocks(shard: Shard, values: Tensor, start: int = 0, prefix: str = "") -> Iterator[Block]:
    """Views of `values`, which stand for the flattened shard from `start` on. Padding is left out."""
    cut, flat, width = shard.cut, values.detach().view(-1), shard.tensor[0].numel()
    position = -start  # in `flat`, of the rows at hand
    for turn in range(cut.rounds):
        for name, whole, first_row, shape in cut.bands():
            rows = cut.rows_per_round(shape)
            top = ((shard.index * cut.rounds if cut.dim == 0 else 0) + turn) * rows
            left = shard.index * width if cut.dim == 1 else 0
            inner = len(shape) - 2  # a convolution's weight has a dimension of size 1 between the two
            at, end = max(-position, 0), min(min(rows, shape[0] - top) * width, len(flat) - position)
            while at < end:  # the end of a row, whole rows, then the start of a row
                row, column = divmod(at, width)
                size = (1, min(width - column, end - at))
                if column == 0 and end - at >= width:
                    size = ((end - at) // width, width)
                sizes = (size[0], *[1] * inner, size[1])[: len(shape)]
                offsets = (first_row + top + row, *[0] * inner, left + column)[: len(shape)]
                part = flat[position + at :][: size[0] * size[1]].view(sizes)
                yield Block(prefix + name, whole, offsets, part)
                at += part.numel()
            position += rows * width
