"""`AsyncLLM`. Its workers are threads here, which all receive weights. The first one's model decodes."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterable
from concurrent.futures import ThreadPoolExecutor
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from vllm.distributed.weight_transfer.base import WeightTransferInitRequest, WeightTransferUpdateRequest
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.nccl_common import NCCLWeightTransferInitInfo
from vllm.llm import Core
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.weights import ALONE

from simulator.driver import DRIVER

STEPS_BETWEEN_OUTPUTS = 3  # a caller that falls behind gets several tokens in one output


class _Model:
    """What a worker's transfer engine loads into."""

    def __init__(self, core: Core | None) -> None:
        self._core = core
        self.received: list[tuple[str, Tensor]] | None = None

    def modules(self) -> list[Any]:
        return []

    def start_reload(self) -> None:
        assert self.received is None, "a weight update is already active"
        self.received = []

    def load_weights(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        assert self.received is not None, "start_weight_update must be called before update_weights"
        self.received += [(name, tensor.clone()) for name, tensor in tensors]

    def finish_reload(self) -> None:
        """It clears no cache."""
        assert self.received is not None, "finish_weight_update without start_weight_update"
        if self._core:
            self._core.reload(self.received)
        self.received = None


class _Worker:
    def __init__(self, parallel_config: SimpleNamespace, backend: str, core: Core | None) -> None:
        self.parallel_config = parallel_config
        self.model_runner = core or SimpleNamespace(get_model=nn.Module)
        engine = WeightTransferEngineFactory.engines[backend]
        self.weight_transfer_engine = engine(parallel_config, _Model(core))

    def transfer(self, method: str, *args: Any) -> None:
        getattr(self.weight_transfer_engine, method)(*args)


class AsyncLLM:
    def __init__(self, model: str, **options: Any) -> None:
        tp, dp = options["tensor_parallel_size"], options["data_parallel_size"]
        assert options["distributed_executor_backend"] == "mp" and not dist.is_initialized()
        assert os.environ["VLLM_WORKER_MULTIPROC_METHOD"] == "spawn"
        assert os.environ.get("VLLM_ENABLE_V1_MULTIPROCESSING") != "0"
        assert not DRIVER.kind or DRIVER.device_count() >= tp * dp, "too few visible devices"
        worker = type("Worker", (_Worker, resolve_name(options["worker_extension_cls"])), {})
        self.core = Core(model, options, ALONE, ALONE)
        backend = options["weight_transfer_config"]["backend"]
        self._workers = [
            worker(
                SimpleNamespace(rank=number % tp, data_parallel_index=number // tp, world_size=tp),
                backend,
                self.core if number == 0 else None,
            )
            for number in range(tp * dp)
        ]
        self._threads = ThreadPoolExecutor(tp * dp)
        self._queues: dict[str, asyncio.Queue[Any]] = {}
        self._is_paused, self._stepping = False, None
        self.replicas: dict[str, int] = {}  # where each request was sent

    @classmethod
    def from_engine_args(cls, arguments: SimpleNamespace) -> "AsyncLLM":
        return cls(**vars(arguments))

    async def generate(
        self,
        prompt: dict[str, list[int]],
        params: SamplingParams,
        request_id: str,
        *,
        lora_request: LoRARequest | None,
        data_parallel_rank: int,
    ) -> AsyncIterator[SimpleNamespace]:
        assert not self._is_paused, "RetryableRequestError: generation is paused"
        assert 0 <= data_parallel_rank < self.core.options["data_parallel_size"]
        assert params.output_kind == RequestOutputKind.DELTA
        self.core.llm_engine.add_request(request_id, prompt, params, lora_request)
        self.replicas[request_id] = data_parallel_rank
        queue = self._queues[request_id] = asyncio.Queue()
        if not self._stepping or self._stepping.done():
            self._stepping = asyncio.create_task(self._step_while_busy())
        await asyncio.sleep(0)  # cancelled here, vLLM has the request and does not abort it
        try:
            while True:
                output = _merged([await queue.get(), *(queue.get_nowait() for _ in range(queue.qsize()))])
                yield output
                if output.finished:
                    return
        except (asyncio.CancelledError, GeneratorExit):
            await self.abort([request_id])
            raise

    async def abort(self, request_ids: list[str]) -> None:
        running = [name for name in request_ids if name in self.core.llm_engine.unfinished]
        self.core.llm_engine.abort_request(running)
        for name in running:
            last = SimpleNamespace(token_ids=[], logprobs=[], finish_reason="abort")
            self._queues[name].put_nowait(SimpleNamespace(finished=True, outputs=[last]))

    async def pause_generation(self, *, mode: str, clear_cache: bool) -> None:
        assert mode == "abort"
        self._is_paused = True
        await self.abort(list(self._queues))
        if clear_cache:
            self.core.llm_engine.prefixes.clear()

    async def resume_generation(self) -> None:
        self._is_paused = False

    async def add_lora(self, request: LoRARequest) -> bool:
        return self.core.llm_engine.add_lora(request)

    async def collective_rpc(self, method: str, args: tuple[Any, ...] = ()) -> None:
        calls = [self._threads.submit(getattr(worker, method), *args) for worker in self._workers]
        await asyncio.gather(*map(asyncio.wrap_future, calls))

    async def init_weight_transfer_engine(self, request: WeightTransferInitRequest) -> None:
        info = NCCLWeightTransferInitInfo(**request.init_info)
        assert info.world_size == info.rank_offset + len(self._workers), "the rendezvous would hang"
        await self.collective_rpc("transfer", ("init_transfer_engine", info))

    async def start_weight_update(self) -> None:
        assert self._is_paused, "requests would run on weights that are half written"
        await self.collective_rpc("transfer", ("start_weight_update",))

    async def update_weights(self, request: WeightTransferUpdateRequest) -> None:
        await self.collective_rpc("transfer", ("update_weights", request.update_info))

    async def finish_weight_update(self) -> None:
        await self.collective_rpc("transfer", ("finish_weight_update",))

    def shutdown(self) -> None:
        self._threads.shutdown(wait=False)

    async def _step_while_busy(self) -> None:
        engine = self.core.llm_engine
        try:
            while engine.has_unfinished_requests():
                for output in engine.step():
                    self._queues[output.request_id].put_nowait(output)
                if engine.steps % STEPS_BETWEEN_OUTPUTS == 0:
                    await asyncio.sleep(0.001)
        except Exception as error:  # the engine is dead, and every request hears of it
            for queue in self._queues.values():
                queue.put_nowait(error)


def _merged(outputs: list[Any]) -> SimpleNamespace:
    if isinstance(outputs[-1], Exception):
        raise outputs[-1]
    parts = [output.outputs[0] for output in outputs]
    whole = SimpleNamespace(
        token_ids=[token for part in parts for token in part.token_ids],
        logprobs=[entry for part in parts for entry in part.logprobs],
        finish_reason=getattr(parts[-1], "finish_reason", None),
        routed_experts=getattr(parts[-1], "routed_experts", None),
    )
    return SimpleNamespace(finished=outputs[-1].finished, outputs=[whole])
