"""vLLM inside the actor's processes, on their process group but in a layout of its own."""

import os
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack
from itertools import chain

import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedConfig

from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.devices import vllm_platform
from mindspeed_rl_port.errors import RunError
from mindspeed_rl_port.families import shape_of
from mindspeed_rl_port.rollout import vllm_setup
from mindspeed_rl_port.rollout.backend import DECODING_STEPS, Assignment, Progress
from mindspeed_rl_port.rollout.expert_counts import ExpertCounts
from mindspeed_rl_port.rollout.stops import Stops
from mindspeed_rl_port.rollout.vllm_adapters import Adapters, on_host, save_adapters
from mindspeed_rl_port.rollout.vllm_setup import Response


def environment_for_vllm(config: Config, hf: PreTrainedConfig, kind: str, rank: int) -> dict[str, str]:
    return {
        **vllm_setup.common_environment(config, hf, kind),
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        # vLLM derives its DP rank from this one, and its groups from the process group's real ranks.
        "RANK": str(rank % config.generate.ranks_per_engine),
        "LOCAL_RANK": os.environ.get("LOCAL_RANK", "0"),
    }


class VllmEngine:
    """Build it while the device is empty: vLLM sizes its KV cache by what it finds there."""

    def __init__(self, hf: PreTrainedConfig, config: Config, kind: str) -> None:
        from vllm import LLM

        settings = config.generate
        self._hf, self._config, self._kind = hf, config, kind
        self._peers, _ = dist.new_subgroups(settings.infer_tensor_parallel_size, backend="gloo")
        self._shape, self._stops = shape_of(hf.to_dict()), Stops(config)
        self._unfinished: dict[int, Response] = {}
        self._asleep: set[str] = set()

        self._cleanup = ExitStack()
        self._folder = vllm_setup.model_folder(hf, config, self._cleanup)
        self._adapters = Adapters(hf, config, self._folder) if config.actor.has_adapters else None
        self.has_base = False
        vllm_platform.register_loader()
        self._llm = LLM(
            **vllm_setup.engine_options(hf, config, kind, self._folder),
            **(self._adapters.options if self._adapters else {}),
            distributed_executor_backend="external_launcher",
            enable_sleep_mode=kind != "cpu",
        )
        if kind == "cpu" and settings.spreads_experts and settings.ranks_per_engine > 1:
            self._llm.apply_model(vllm_platform.refuse_spread_cpu_experts)
        self._check_graphs()
        self._counts = None
        if settings.expert_counts_path:
            self._counts = ExpertCounts(settings.expert_counts_path, self._shape, kind)
            vllm_platform.watch_routers(self._llm, self._counts.record)
        self.sleep()

    def load(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """The KV cache stays asleep, so the training weights may still be on the device."""
        stream = vllm_setup.as_vllm_holds_them(tensors, self._hf, self._config)
        self._wake("weights")
        if self._kind == "cpu":
            self._llm.apply_model(vllm_platform.forget_cpu_expert_kernels)
        # Unlike a model's load_weights, this redoes what kernels did to the weights, such as transposing.
        self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": stream})
        assert next(stream, None) is None, "vLLM left the weight stream early"
        self._check_graphs()
        self._reset_prefix_cache()
        self.has_base = self._adapters is not None

    def load_adapters(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        assert self._adapters and self.has_base
        save_adapters(on_host(tensors), self._adapters.folder)
        self._wake("weights")
        self._llm.llm_engine.add_lora(self._adapters.renew())  # it takes the one slot from the old version
        self._reset_prefix_cache()

    def step(self, assignments: Sequence[Assignment], stop_ids: Sequence[int]) -> dict[int, Progress]:
        """Tensor-parallel peers must run the same requests in the same order, so they pool theirs."""
        self._wake("kv_cache")
        engine, adapters = self._llm.llm_engine, self._adapters.request if self._adapters else None
        shares: list[Sequence[Assignment]] = [()] * self._peers.size()
        dist.all_gather_object(shares, assignments, group=self._peers)
        for assignment in chain.from_iterable(shares):
            response = Response(assignment, self._config, self._shape, self._stops, stop_ids)
            engine.add_request(
                str(assignment.ticket), response.prompt, response.parameters, lora_request=adapters
            )
            self._unfinished[assignment.ticket] = response
        for _ in range(DECODING_STEPS):
            if not engine.has_unfinished_requests():  # a collective: a rank with none steps for its experts
                break
            for output in engine.step():
                response = self._unfinished[int(output.request_id)]
                response.keep(output)
                if response.progress.finished and not output.finished:  # peers see the same stop string
                    engine.abort_request([output.request_id])
        return self._hand_over(
            [ticket for ticket, each in self._unfinished.items() if each.progress.finished]
        )

    def withdraw(self, tickets: Collection[int], episodes: Collection[int]) -> None:
        """vLLM's prefix cache knows no episodes, and evicts by itself."""
        own = [ticket for ticket in self._unfinished if ticket in tickets]
        self._llm.llm_engine.abort_request(list(map(str, own)))
        self._hand_over(own)

    def abort(self) -> dict[int, Progress]:
        self._llm.llm_engine.abort_request(list(map(str, self._unfinished)))
        if self._counts:
            self._counts.save()
        return self._hand_over(list(self._unfinished))

    def sleep(self) -> None:
        self._wake("kv_cache")  # sleep unmaps everything, and expects it all to be there
        self._llm.sleep(level=1 if self.has_base else 2)  # 1 keeps the weights on the host
        self._asleep = {"weights", "kv_cache"}

    def close(self) -> None:
        from vllm.distributed import destroy_distributed_environment, destroy_model_parallel

        del self._llm
        destroy_model_parallel()
        destroy_distributed_environment()  # torch's process group goes with it
        self._cleanup.close()

    def _hand_over(self, tickets: Iterable[int]) -> dict[int, Progress]:
        """The first of the peers answers for them all."""
        leaving = {ticket: self._unfinished.pop(ticket).progress for ticket in tickets}
        return leaving if self._peers.rank() == 0 else {}

    def _wake(self, part: str) -> None:
        if part in self._asleep:
            self._llm.wake_up(tags=[part])
            self._asleep.remove(part)

    def _check_graphs(self) -> None:
        if vllm_platform.has_graphs(self._kind, self._config.generate):
            self._llm.apply_model(vllm_platform.check_addresses)

    def _reset_prefix_cache(self) -> None:
        if not self._llm.reset_prefix_cache():
            raise RunError(
                "vLLM kept prefixes that the old weights computed. "
                "Set generate_config.enable_prefix_caching=false."
            )
