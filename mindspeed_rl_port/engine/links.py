"""A short, checked exchange in every group of ranks, before any weight is loaded.

Left alone, a group connects at its first use. That may be hours into a run, when memory is fullest, and a
network fault then looks like a slow step.
"""

import socket
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from functools import partial

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from mindspeed_rl_port.attention.ring import Ring
from mindspeed_rl_port.compat.fixes import expert_norm_group
from mindspeed_rl_port.devices.select import Device
from mindspeed_rl_port.errors import RunError

LIMIT_S = 180.0  # for one group, connecting included
TIMED_BYTES, CPU_TIMED_BYTES = 64 << 20, 1 << 16
_GROUPS: dict[str, Callable[[], dist.ProcessGroup | None]] = {
    "world": lambda: dist.group.WORLD,
    "tensor-parallel": parallel_state.get_tensor_model_parallel_group,
    "pipeline": parallel_state.get_pipeline_model_parallel_group,
    "context-parallel": parallel_state.get_context_parallel_group,
    "Ulysses": lambda: parallel_state.get_hierarchical_context_parallel_groups()[0],
    "ring": lambda: parallel_state.get_hierarchical_context_parallel_groups()[1],
    "tied-embedding": partial(parallel_state.get_embedding_group, check_initialized=False),  # the end stages'
    "expert-parallel": parallel_state.get_expert_model_parallel_group,
    "expert tensor-parallel": parallel_state.get_expert_tensor_parallel_group,
    "token-count": parallel_state.get_expert_tensor_and_model_parallel_group,
    "gradient": partial(parallel_state.get_data_parallel_group, with_context_parallel=True),
    "gradient-norm": parallel_state.get_model_parallel_group,
    "sharded gradient-norm": parallel_state.get_intra_distributed_optimizer_instance_group,
    "expert gradient": parallel_state.get_expert_data_parallel_group,
    "expert gradient-norm": expert_norm_group,
    "balance-loss": parallel_state.get_tensor_and_context_parallel_group,
}


def check_links(names: Collection[str], device: Device) -> dict[str, float]:
    """Every rank calls this. Returns the bytes a second that an all-reduce moves, for each of its groups."""
    if names:
        _wait_for_all_ranks()
    groups = {name: get() for name, get in _GROUPS.items() if name in names}
    return {name: _within_limit(name, group, device) for name, group in groups.items() if group is not None}


def describe_links(bandwidths: Sequence[Mapping[str, float]]) -> str:
    """From every rank's results. A group that has fallen back to TCP stands out by its speed."""
    names = [name for name in _GROUPS if any(name in own for own in bandwidths)]
    slowest = (f"{name} {min(own[name] for own in bandwidths if name in own) / 1e9:.3g}" for name in names)
    return f"Every group of ranks answers. All-reduce in GB/s, at the slowest: {', '.join(slowest)}."


def _wait_for_all_ranks() -> None:
    """Through the store, so that a rank that is slow to start does not count against a link."""
    assert dist.group.WORLD is not None
    store = dist.group.WORLD.get_group_store()
    if store.add("links/arrived", 1) == dist.get_world_size():
        store.set("links/all", "")
    store.wait(["links/all"])


def _within_limit(name: str, group: dist.ProcessGroup, device: Device) -> float:
    """Nothing can interrupt a collective library that is connecting, so that happens in a thread."""
    outcome: Future[float] = Future()

    def run() -> None:
        try:
            device.use_in_this_thread()
            if name == "pipeline" and parallel_state.get_virtual_pipeline_model_parallel_world_size():
                _exchange_unbatched(group, device.place)
            outcome.set_result(_exchange(group, device))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    try:
        return outcome.result(LIMIT_S)
    except (TimeoutError, RuntimeError) as error:
        cause = str(error) or f"no answer in {LIMIT_S:g} s"
        raise RunError(
            f"Rank {dist.get_rank()} on {socket.gethostname()} cannot use its {name} group, ranks "
            f"{dist.get_process_group_ranks(group)}: {cause}. {device.network_advice}"
        ) from error


def _exchange(group: dist.ProcessGroup, device: Device) -> float:
    rank, size, place = group.rank(), group.size(), device.place
    own = torch.full((8,), float(rank), device=place)

    gathered = own.new_empty(size * len(own))
    dist.all_gather_into_tensor(gathered, own, group=group)
    _expect("an all-gather", gathered, torch.arange(size).repeat_interleave(len(own)))

    (received,) = Ring(device.kernel, group).pass_on(own)()
    _expect("an exchange with its neighbours", received, torch.tensor((rank - 1) % size))

    values = own.new_empty((CPU_TIMED_BYTES if place.type == "cpu" else TIMED_BYTES) // own.element_size())
    for _ in range(2):  # the first one sets up the route for this size
        start = time.monotonic()
        dist.all_reduce(values.fill_(rank), group=group)
        extremes = torch.stack(values.aminmax()).cpu()
        seconds = time.monotonic() - start
        _expect("an all-reduce", extremes, torch.tensor(size * (size - 1) // 2))
    return 2 * (size - 1) / size * values.nbytes / seconds


def _exchange_unbatched(group: dist.ProcessGroup, place: torch.device) -> None:
    """An interleaved pipeline sends this way, for which each pair of neighbours connects separately."""
    ranks, rank = dist.get_process_group_ranks(group), group.rank()
    after, before = ranks[(rank + 1) % len(ranks)], ranks[rank - 1]
    own, received = torch.full((8,), float(ranks[rank]), device=place), torch.empty(8, device=place)
    # As in Megatron: even stages send first, and of two stages the second answers in the world's group.
    back = dist.group.WORLD if len(ranks) == 2 else group
    if rank % 2 == 0:
        dist.send(own, after, group)
        dist.recv(received, before, back)
    else:
        dist.recv(received, before, group)
        dist.send(own, after, back)
    _expect("a message from the stage before", received, torch.tensor(before))


def _expect(what: str, found: Tensor, expected: Tensor) -> None:
    if not (found.cpu() == expected).all():
        raise RuntimeError(f"{what} gave wrong values")
