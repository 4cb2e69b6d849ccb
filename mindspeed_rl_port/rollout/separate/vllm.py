"""vLLM's asynchronous engine as a separate sampler, and the trainer's end of its weight transfer."""

import asyncio
import json
import math
import os
import threading
from collections import Counter
from collections.abc import Collection, Coroutine, Iterable, Sequence
from contextlib import ExitStack, aclosing
from itertools import count, groupby
from typing import Any, NamedTuple, TypeVar

from torch import Tensor
from transformers import PreTrainedConfig

from mindspeed_rl_port.child import import_path
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.devices.vllm_platform import has_graphs, register_loader
from mindspeed_rl_port.devices.vllm_transfer import TRANSFER_BACKENDS, Broadcaster
from mindspeed_rl_port.families import shape_of
from mindspeed_rl_port.families.lora import is_factor
from mindspeed_rl_port.rollout import vllm_setup
from mindspeed_rl_port.rollout.backend import Assignment
from mindspeed_rl_port.rollout.separate.backend import Outbox
from mindspeed_rl_port.rollout.separate.link import Link, TensorInfo
from mindspeed_rl_port.rollout.separate.vllm_gloo import GlooBroadcaster
from mindspeed_rl_port.rollout.stops import Stops
from mindspeed_rl_port.rollout.vllm_adapters import Adapters
from mindspeed_rl_port.rollout.vllm_setup import Response

T = TypeVar("T")
WORKER_EXTENSION = "mindspeed_rl_port.rollout.separate.vllm_worker.WorkerExtension"
# Keys in the link's store. A sender starts no collective until the sampler has said that it is ready for it.
TRANSFER_INFO, READY = "vllm/transfer", "vllm/ready/{}"


class _Running(NamedTuple):
    task: asyncio.Task[None]
    context_key: int
    replica: int  # vLLM's data-parallel rank, each of which has a prefix cache of its own


class AsyncVllm:
    """vLLM starts a process for each device. All its calls are made in one thread, with an event loop."""

    def __init__(self, hf: PreTrainedConfig, config: Config, kind: str, outbox: Outbox) -> None:
        os.environ.update(
            vllm_setup.common_environment(config, hf, kind),
            VLLM_WORKER_MULTIPROC_METHOD="spawn",  # this process has threads
            PYTHONPATH=import_path(),
        )
        # vLLM gives a step 5 minutes, and its first one may compile kernels for longer.
        seconds = math.ceil(60 * config.run.hang_timeout_minutes)
        os.environ.setdefault("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", str(seconds))
        self._config, self._outbox, self._stops = config, outbox, Stops(config)
        self._shape = shape_of(hf.to_dict())
        self._running: dict[int, _Running] = {}
        self._episode_replicas: dict[int, int] = {}
        self._collectives = count()
        self._cleanup = ExitStack()
        self._folder = vllm_setup.model_folder(hf, config, self._cleanup)
        self._adapters = Adapters(hf, config, self._folder) if config.actor.has_adapters else None
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="vllm", daemon=True).start()
        self._llm = self._wait(self._start(hf, kind))
        self._has_graphs = has_graphs(kind, config.generate)
        self._check_graphs()

    def connect(self, link: Link) -> None:
        from vllm.distributed.weight_transfer.base import WeightTransferInitRequest

        self._link = link
        info = json.loads(link.store.get(TRANSFER_INFO))
        self._join_sender(self._llm.init_weight_transfer_engine(WeightTransferInitRequest(info)))

    def load(self) -> None:
        """Requests were aborted, and go on from their ids. So no token mixes two versions."""
        self._wait(self._llm.pause_generation(mode="abort", clear_cache=True))
        for are_adapters, buckets in groupby(self._link.buckets(), lambda bucket: is_factor(bucket[0].name)):
            (self._load_adapters if are_adapters else self._load_weights)(map(_update_info, buckets))
        self._wait(self._llm.resume_generation())

    def submit(self, assignments: Sequence[Assignment], stop_ids: Sequence[int]) -> None:
        responses = [
            (each, Response(each, self._config, self._shape, self._stops, stop_ids)) for each in assignments
        ]
        self._wait(self._begin(responses))

    def withdraw(self, tickets: Collection[int], episodes: Collection[int]) -> None:
        self._wait(self._end(tickets))
        for episode in episodes:
            self._episode_replicas.pop(episode, None)

    def abort(self) -> None:
        self._wait(self._end(None))
        self._episode_replicas = {}

    def close(self) -> None:
        self._wait(self._shut_down())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._cleanup.close()

    def _wait(self, call: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(call, self._loop).result()

    def _join_sender(self, collective: Coroutine[Any, Any, Any]) -> None:
        self._link.store.set(READY.format(next(self._collectives)), "")
        self._wait(collective)

    def _load_weights(self, updates: Iterable[dict[str, Any]]) -> None:
        from vllm.distributed.weight_transfer.base import WeightTransferUpdateRequest

        self._wait(self._llm.start_weight_update())
        for update in updates:
            self._join_sender(self._llm.update_weights(WeightTransferUpdateRequest(update)))
        self._wait(self._llm.finish_weight_update())
        self._check_graphs()

    def _check_graphs(self) -> None:
        if self._has_graphs:
            self._wait(self._llm.collective_rpc("check_weight_addresses"))

    def _load_adapters(self, updates: Iterable[dict[str, Any]]) -> None:
        assert self._adapters
        for update in updates:
            self._join_sender(self._llm.collective_rpc("receive_adapters", args=(update,)))
        self._wait(self._llm.collective_rpc("save_received_adapters", args=(self._adapters.folder,)))
        self._wait(self._llm.add_lora(self._adapters.renew()))  # it takes the one slot from the old version

    async def _start(self, hf: PreTrainedConfig, kind: str) -> Any:
        from vllm import AsyncEngineArgs
        from vllm.v1.engine.async_llm import AsyncLLM

        register_loader()
        arguments = AsyncEngineArgs(
            **vllm_setup.engine_options(hf, self._config, kind, self._folder),
            **(self._adapters.options if self._adapters else {}),
            distributed_executor_backend="mp",  # in a Ray actor, vLLM might ask Ray for more devices
            worker_extension_cls=WORKER_EXTENSION,
            weight_transfer_config={"backend": TRANSFER_BACKENDS[kind]},
            disable_log_stats=True,
        )
        return AsyncLLM.from_engine_args(arguments)

    async def _begin(self, responses: Sequence[tuple[Assignment, Response]]) -> None:
        replicas = range(self._config.generate.infer_expert_parallel_size)
        loads = Counter(each.replica for each in self._running.values())
        homes = {each.context_key: each.replica for each in self._running.values()}
        for (ticket, request, _), response in responses:
            key = hash(request.context_key)
            replica = homes.setdefault(key, min(replicas, key=loads.__getitem__))
            if request.episode is not None:
                replica = self._episode_replicas.setdefault(request.episode, replica)
            loads[replica] += 1
            task = asyncio.create_task(self._follow(ticket, response, replica))
            self._running[ticket] = _Running(task, key, replica)

    async def _follow(self, ticket: int, response: Response, replica: int) -> None:
        outputs = self._llm.generate(
            response.prompt,
            response.parameters,
            str(ticket),
            lora_request=self._adapters.request if self._adapters else None,
            data_parallel_rank=replica,
        )
        try:
            async with aclosing(outputs):  # which aborts a request that we leave at its stop string
                async for output in outputs:
                    self._outbox.put(ticket, response.keep(output))
                    if response.progress.finished:
                        del self._running[ticket]  # now, since the ticket may come back for its routes
                        break
        except Exception as error:  # nobody waits for this task
            self._outbox.fail(error)

    async def _end(self, tickets: Collection[int] | None) -> None:
        """None stands for all. A task that is cancelled aborts its request."""
        ending = [ticket for ticket in self._running if tickets is None or ticket in tickets]
        tasks = [self._running.pop(ticket).task for ticket in ending]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._llm.abort(list(map(str, ending)))  # but not if vLLM was still adding it

    async def _shut_down(self) -> None:
        self._llm.shutdown()


def _update_info(bucket: Sequence[TensorInfo]) -> dict[str, Any]:
    return {
        "names": [info.name for info in bucket],
        "dtype_names": [str(info.dtype).removeprefix("torch.") for info in bucket],
        "shapes": [list(info.shape) for info in bucket],
    }


class VllmSender:
    """Broadcasts to all of one sampler's workers."""

    def __init__(self, hf: PreTrainedConfig, config: Config, backend: str, link: Link) -> None:
        self._hf, self._config, self._link, self._collectives = hf, config, link, count()
        workers = config.generate.ranks_per_engine
        self._broadcaster = (
            GlooBroadcaster(link, workers)
            if backend == "gloo"
            else Broadcaster(backend, link.address[0], workers)
        )
        link.store.set(TRANSFER_INFO, json.dumps(self._broadcaster.init_info))
        self._wait_for_sampler()
        self._broadcaster.connect()

    def send(self, bucket: Sequence[tuple[str, Tensor]]) -> None:
        tensors = vllm_setup.as_vllm_holds_them(bucket, self._hf, self._config)
        for _, group in groupby(tensors, lambda item: is_factor(item[0])):
            alike = list(group)
            self._link.announce(alike)
            self._wait_for_sampler()
            self._broadcaster.send(alike)

    def close(self) -> None:
        threading.Thread(target=self._broadcaster.close, daemon=True).start()

    def _wait_for_sampler(self) -> None:
        """A collective with a dead peer would hold this device, while the store's wait has a limit."""
        key = READY.format(next(self._collectives))
        self._link.store.wait([key])
        self._link.store.delete_key(key)
