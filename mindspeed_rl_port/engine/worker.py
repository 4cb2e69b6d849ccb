"""One rank's process: the roles that share its parallel layout, and the sampler beside the actor.

Training and rollout take turns on the device. Each turn starts when its first call comes.
"""

import logging
import math
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel

from mindspeed_rl_port.algorithms.tokens import Loss
from mindspeed_rl_port.config.groups import groups_in_use, parallel_sizes
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.config.schema.profiling import FORWARD_STAGES
from mindspeed_rl_port.devices.environment import prepare_environment
from mindspeed_rl_port.devices.flash3 import try_flash_3
from mindspeed_rl_port.devices.kernel_check import check_kernel
from mindspeed_rl_port.devices.select import activate
from mindspeed_rl_port.devices.vllm_platform import keeping_streams
from mindspeed_rl_port.engine.engine import Engine, MicroBatch
from mindspeed_rl_port.engine.links import check_links
from mindspeed_rl_port.engine.offload import PARTS, Offloader
from mindspeed_rl_port.engine.profiler import Profiler
from mindspeed_rl_port.engine.training_state import blocks_to_save
from mindspeed_rl_port.families import shape_of
from mindspeed_rl_port.models.settings import training_dtype
from mindspeed_rl_port.packing.sample import Floats
from mindspeed_rl_port.rollout.backend import Assignment, Backend, Progress, choose_backend
from mindspeed_rl_port.rollout.builtin.sampler import Sampler
from mindspeed_rl_port.rollout.kept_experts import KeptExperts
from mindspeed_rl_port.rollout.separate.link import Address
from mindspeed_rl_port.rollout.separate.sending import Senders
from mindspeed_rl_port.rollout.vllm import VllmEngine, environment_for_vllm
from mindspeed_rl_port.weights.block_writing import BlockWrite
from mindspeed_rl_port.weights.source import WeightSource
from mindspeed_rl_port.weights.stream import Receivers


class RankInfo(NamedTuple):
    data_rank: int
    reports: bool  # true on one rank of each replica


class Worker:
    def __init__(
        self,
        config: Config,
        sources: Mapping[str, WeightSource],
        device: str,
        rank: int,
        world_size: int,
        init_method: str,
    ) -> None:
        logging.getLogger("megatron").setLevel(logging.ERROR)
        prepare_environment(config, device)
        samples = "actor" in sources and config.on_policy and not config.separate_devices
        with_vllm = samples and choose_backend(config, device)[0].generate.backend == "vllm"
        if with_vllm:
            os.environ.update(environment_for_vllm(config, sources["actor"].config, device, rank))
        self.device = activate(device, config.run.npu_deterministic)
        may_fuse = all(config.roles[name].kernels.fused_kernels is not False for name in sources)
        self._notices = try_flash_3(self.device.kernel, self.device.place) if may_fuse else []
        for dtype in {training_dtype(config.roles[name]) for name in sources}:
            check_kernel(self.device.kernel, self.device.place, dtype)
            if any(shape_of(source.config.to_dict()).window for source in sources.values()):
                check_kernel(self.device.kernel, self.device.place, dtype, windows=True)

        name, source = next(iter(sources.items()))
        role = config.roles[name]
        # The controller's limit comes first, and shows stacks.
        minutes = math.ceil(config.run.hang_timeout_minutes) + 1
        timeout = timedelta(minutes=minutes)
        dist.init_process_group(self.device.backend, init_method, timeout, world_size, rank)
        sizes = parallel_sizes(role, source.config.num_hidden_layers)
        parallel_state.initialize_model_parallel(
            **sizes, create_gloo_process_groups=False, distributed_timeout_minutes=minutes
        )

        groups = (groups_in_use(config, name, shape_of(s.config.to_dict())) for name, s in sources.items())
        self._bandwidths = check_links(set().union(*groups), self.device)

        self.sampler: Backend | None = None
        self._receivers: Receivers | None = None
        if with_vllm:
            self._receivers = KeptExperts(config, shape_of(sources["actor"].config.to_dict())).receivers
            with keeping_streams(device):
                self.sampler = VllmEngine(sources["actor"].config, config, device)
        elif samples:
            self.sampler = Sampler(sources["actor"], config, self.device.place)
        self._senders = Senders(source, config, self.device) if config.separate_devices else None
        # After vLLM, which sets seeds too.
        # Tensor-parallel peers must drop out the same units, and other ranks different ones.
        replica = rank // role.layout.tensor_model_parallel_size
        tensor_parallel.model_parallel_cuda_manual_seed(config.run.seed + replica)

        self._profiler = Profiler(config, device, name, rank)
        on_actors_device = "actor" in sources or config.rl.use_integrated_worker
        takes_turns = config.on_policy and on_actors_device and not config.separate_devices
        self._offloaded = config.generate.offloaded if takes_turns else ()
        # Roles in another layout are other processes on this device. Neither side hears of the other's
        # turn, so each clears the device whenever its own call, or round of sampling, ends.
        self._has_neighbours = config.rl.use_integrated_worker and len(sources) < len(config.roles)
        self._sampling = False
        self._needs_sync = False  # the actor has taken a step since the last one
        self._cut_short: dict[int, Progress] = {}  # by the sampler's sleep, and not yet handed back
        self._writes: dict[str, BlockWrite] = {}  # each role's latest
        self.offloaders: dict[str, Offloader] = {}
        self._engine_of = config.engine_of
        for name, source in sources.items():
            if config.engine_of(name) != name:
                continue
            self._offload_all_but(name)  # they may not fit the device together
            self.offloaders[name] = Offloader(Engine(config, name, source, self.device))
        self._make_way()

    @property
    def engines(self) -> dict[str, Engine]:
        """Every role, with its whole training state in place."""
        self._leave_rollout()
        return {name: offloader.move_to_device(*PARTS) for name, offloader in self.offloaders.items()}

    def bandwidths(self) -> dict[str, float]:
        """Bytes a second in each of this rank's groups, as measured at start-up."""
        return self._bandwidths

    def notices(self) -> list[str]:
        return self._notices + [notice for own in self.offloaders.values() for notice in own.engine.notices]

    def rank_info(self) -> RankInfo:
        reports = (
            parallel_state.is_pipeline_last_stage(ignore_virtual=True)
            and parallel_state.get_tensor_model_parallel_rank() == 0
            and parallel_state.get_context_parallel_rank() == 0
        )
        return RankInfo(parallel_state.get_data_parallel_rank(), reports)

    def infer(self, role: str, micro_batches: Sequence[MicroBatch]) -> list[Floats]:
        owner = self._engine_of(role)
        with self._training(owner, FORWARD_STAGES[role]) as offloader:
            engine = offloader.move_to_device("param")
            outputs = (engine.infer if owner == role else engine.infer_as_reference)(micro_batches)
        return outputs if self.rank_info().reports else []

    def backward(
        self, role: str, micro_batches: Sequence[MicroBatch], loss: Loss, total_tokens: int
    ) -> dict[str, float]:
        with self._training(role, f"{role}_update") as offloader:
            offloader.has_gradient = True
            return offloader.move_to_device("param", "grad").backward(micro_batches, loss, total_tokens)

    def step(self, role: str, lr: float) -> float:
        with self._training(role, f"{role}_update") as offloader:
            self._needs_sync |= role == "actor"
            return offloader.step(lr)

    def apply(self, role: str, function: Callable[..., Any], *args: Any) -> Any:
        """Runs function(engine, *args) with the training state in place. A swapped optimizer stays out."""
        with self._training(role, "apply") as offloader:
            return function(offloader.move_to_device(*offloader.unswapped_parts), *args)

    def save(self, role: str, folder: Path, with_optimizer: bool, background: bool) -> bool:
        """Begins this rank's write. Returns whether its host lacked the memory to leave that to a thread."""
        self._writes[role] = self.apply(
            role, lambda engine: BlockWrite(blocks_to_save(engine, with_optimizer), folder, background)
        )
        return self._writes[role].lacked_memory

    def finish_saving(self) -> None:
        for write in self._writes.values():
            write.wait()

    def begin_iteration(self, iteration: int) -> None:
        self._profiler.begin_iteration(iteration)

    def sync_sampler(self) -> None:
        """At the peak the device holds the actor's weights, the sampler's and one bucket."""
        assert self.sampler
        with self._profiler.stage("sync_sampler"):
            self._leave_rollout()
            actor = self.offloaders["actor"]
            self._offload_all_but("actor")
            actor.move_to_host(*(part for part in self._offloaded if part != "param"))
            self.device.release_memory()
            engine = actor.move_to_device("param")
            if not (engine.role.has_adapters and self.sampler.has_base):
                self.sampler.load(engine.weights(self._receivers))
            if engine.role.has_adapters:
                self.sampler.load_adapters(engine.adapters())
            actor.move_to_host(*self._offloaded)
            self.device.release_memory()
        self._sampling, self._needs_sync = True, False

    def open_links(self, samplers: Sequence[int]) -> dict[int, Address]:
        assert self._senders
        return self._senders.open(samplers)

    def send_weights(self, samplers: Sequence[int], are_new: bool) -> dict[int, str]:
        """To separate samplers. Returns why they did not reach those that they did not."""
        assert self._senders
        assert are_new or not self._needs_sync, "the weights of the samplers' version are gone"
        self._needs_sync = False
        if not samplers:
            return {}
        with self._training("actor", "sync_sampler") as actor:
            engine = actor.move_to_device("param")
            adapters = engine.adapters if engine.role.has_adapters else None
            return self._senders.send(samplers, engine.weights, adapters)

    def generate(self, assignments: Sequence[Assignment], stop_ids: Sequence[int]) -> dict[int, Progress]:
        """Takes new requests, and does one step. Returns those that the sampler no longer has, by ticket."""
        assert self.sampler
        if not self._sampling:
            assert not self._needs_sync, "the weights that the sampler had are gone: load new ones"
            self.sync_sampler()
        with self._profiler.stage("actor_generate"):
            return self._hand_back() | self.sampler.step(assignments, stop_ids)

    def withdraw(self, tickets: Collection[int], episodes: Collection[int]) -> None:
        if self.sampler and self._sampling:
            self.sampler.withdraw(tickets, episodes)

    def pause_sampler(self) -> dict[int, Progress]:
        """Frees the device, and returns every unfinished request."""
        self._leave_rollout()
        return self._hand_back()

    def end_round(self) -> None:
        """Drops any unfinished requests, and leaves the device to the roles in other processes."""
        if self._has_neighbours:
            self._leave_rollout()
        elif self.sampler and self._sampling:
            self.sampler.abort()
        self._cut_short = {}

    def close(self) -> None:
        self._profiler.stop()
        for write in self._writes.values():
            write.cancel()
        self.offloaders.clear()
        if self._senders:
            self._senders.close()
        parallel_state.destroy_model_parallel()
        if self.sampler:
            self.sampler.close()
        if dist.is_initialized():
            dist.destroy_process_group()

    @contextmanager
    def _training(self, role: str, stage: str) -> Iterator[Offloader]:
        """The caller moves the parts that it needs to the device."""
        offloader = self.offloaders[role]
        with self._profiler.stage(stage):
            self._leave_rollout()
            self._offload_all_but(role)
            yield offloader
            offloader.swap_out()
            if not offloader.has_gradient:
                self._make_way()

    def _leave_rollout(self) -> None:
        if self.sampler and self._sampling:
            self._cut_short |= self.sampler.abort()
            self.sampler.sleep()
            self.device.release_memory()
            self._sampling = False

    def _hand_back(self) -> dict[int, Progress]:
        cut_short, self._cut_short = self._cut_short, {}
        return cut_short

    def _offload_all_but(self, role: str | None) -> None:
        """What is offloaded leaves at the next rollout anyway, so the roles that wait make room now."""
        for name, offloader in self.offloaders.items():
            if name != role:
                offloader.move_to_host(*self._offloaded)

    def _make_way(self) -> None:
        if self._has_neighbours:
            if not self.sampler:
                self._offload_all_but(None)
            self.device.release_memory()
