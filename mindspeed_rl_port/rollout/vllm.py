"""vLLM inside the actor's processes, on their process group but in a layout of its own."""

import copy
import os
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedConfig

from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.devices import vllm_platform
from mindspeed_rl_port.errors import RunError
from mindspeed_rl_port.families import shape_of
from mindspeed_rl_port.rollout.backend import DECODING_STEPS, Assignment, Progress
from mindspeed_rl_port.rollout.expert_counts import ExpertCounts
from mindspeed_rl_port.rollout.stops import Stops, StopStrings

EMBEDDING, FINAL_NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"
# vLLM's "dummy" under another name, because vllm-ascend ignores an expert map under that one.
LOAD_FORMAT = "streamed"
SEED_STRIDE = 0x9E3779B97F4A7C15  # odd, and far from every small number


def environment_for_vllm(config: Config, hf: PreTrainedConfig, kind: str, rank: int) -> dict[str, str]:
    defaults = {
        "VLLM_HOST_IP": "127.0.0.1",  # or it asks the network for a route. Ray's ranks have their node's
        "VLLM_LOGGING_LEVEL": "ERROR",
    }
    return {
        **{name: os.environ.get(name, value) for name, value in defaults.items()},
        **vllm_platform.vllm_environment(kind, config, shape_of(hf.to_dict())),
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_DP_SIZE": "1",  # read only where our argument is 1 too
        # vLLM derives its DP rank from this one, and its groups from the process group's real ranks.
        "RANK": str(rank % config.generate.ranks_per_engine),
        "LOCAL_RANK": os.environ.get("LOCAL_RANK", "0"),
    }


class _Response(NamedTuple):
    progress: Progress
    stop_strings: StopStrings | None


class VllmEngine:
    """Build it while the device is empty: vLLM sizes its KV cache by what it finds there."""

    def __init__(self, hf: PreTrainedConfig, config: Config, kind: str) -> None:
        from vllm import LLM
        from vllm.model_executor.model_loader import DummyModelLoader, register_model_loader

        settings = config.generate
        self._sampling, self._max_length = settings.sampling_config, config.max_sample_tokens
        self._peers, _ = dist.new_subgroups(settings.infer_tensor_parallel_size, backend="gloo")
        self._settings, self._kind, self._has_cache = settings, kind, True
        self._stops = Stops(config)
        self._unfinished: dict[int, _Response] = {}

        # A folder with no weights, and no generation_config.json to bring sampling defaults of its own.
        self._folder = tempfile.TemporaryDirectory(prefix="msrl-vllm-")
        hf, shape = copy.deepcopy(hf), shape_of(hf.to_dict())
        hf.architectures = [shape.model_class]
        # The trainer takes any length, but vLLM's rotary table ends here. YaRN may derive its scale from it.
        if hf.rope_parameters["rope_type"] != "yarn":
            hf.max_position_embeddings = max(hf.max_position_embeddings, self._max_length)
        # A kernel may keep its own form of the head, and vLLM renews that only if the head itself is sent.
        self._tied, hf.tie_word_embeddings = hf.tie_word_embeddings, False
        hf.save_pretrained(self._folder.name)
        register_model_loader(LOAD_FORMAT)(DummyModelLoader)
        self._llm = LLM(
            model=self._folder.name,
            load_format=LOAD_FORMAT,
            skip_tokenizer_init=True,
            generation_config="vllm",
            distributed_executor_backend="external_launcher",
            tensor_parallel_size=settings.infer_tensor_parallel_size,
            data_parallel_size=settings.infer_expert_parallel_size,
            enable_expert_parallel=settings.spreads_experts,
            dtype=settings.dtype,
            seed=self._sampling.seed,
            logprobs_mode="raw_logprobs",
            max_model_len=self._max_length,
            max_num_seqs=settings.max_num_seqs,
            max_num_batched_tokens=max(settings.max_num_batched_tokens, settings.max_num_seqs or 0),
            enable_chunked_prefill=True,
            enable_prefix_caching=settings.enable_prefix_caching,
            gpu_memory_utilization=settings.gpu_memory_utilization,
            enforce_eager=settings.enforce_eager,
            **vllm_platform.vllm_options(kind, settings, Path(self._folder.name)),
        )
        self._counts = None
        if settings.expert_counts_path:
            self._counts = ExpertCounts(settings.expert_counts_path, shape, kind)
            vllm_platform.watch_routers(self._llm, self._counts.record)
        self.sleep()

    def load(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """The KV cache stays asleep, so the training weights may still be on the device."""
        stream = self._adapted(tensors)
        self._llm.wake_up(tags=["weights"])
        vllm_platform.prepare_reload(self._kind, self._llm)
        # Unlike a model's load_weights, this redoes what kernels did to the weights, such as transposing.
        self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": stream})
        assert next(stream, None) is None, "vLLM left the weight stream early"
        if not self._llm.reset_prefix_cache():
            raise RunError(
                "vLLM kept prefixes that the old weights computed. "
                "Set generate_config.enable_prefix_caching=false."
            )

    def step(self, assignments: Sequence[Assignment], stop_ids: Sequence[int]) -> dict[int, Progress]:
        """Tensor-parallel peers must run the same requests in the same order, so they pool theirs."""
        self._wake_cache()
        engine, stop_ids = self._llm.llm_engine, self._stops.ids(stop_ids)
        shares: list[Sequence[Assignment]] = [()] * self._peers.size()
        dist.all_gather_object(shares, assignments, group=self._peers)
        for assignment in chain.from_iterable(shares):
            ticket, request, sampled = assignment
            prompt = {"prompt_token_ids": request.context.tolist() + sampled.tolist()}
            engine.add_request(str(ticket), prompt, self._parameters(assignment, stop_ids))
            self._unfinished[ticket] = _Response(Progress(), self._stops.strings(assignment))
        for _ in range(DECODING_STEPS):
            if not engine.has_unfinished_requests():  # a collective: a rank with none steps for its experts
                break
            for output in engine.step():
                self._keep(output, stop_ids)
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
        self._wake_cache()  # sleep unmaps everything, and expects it all to be there
        self._llm.sleep(level=2)
        self._has_cache = False

    def close(self) -> None:
        from vllm.distributed import destroy_distributed_environment, destroy_model_parallel

        del self._llm
        destroy_model_parallel()
        destroy_distributed_environment()  # torch's process group goes with it
        self._folder.cleanup()

    def _keep(self, output: Any, stop_ids: Sequence[int]) -> None:
        """vLLM has no tokenizer, so we end a request at its stop string. Peers see the same tokens."""
        (new,), (progress, strings) = output.outputs, self._unfinished[int(output.request_id)]
        for place, token in enumerate(new.token_ids):
            stops = token in stop_ids or bool(strings and strings.completed_by(token))
            progress.add(token, new.logprobs[place][token].logprob, stops, is_last=False)
            if stops:
                break
        if output.finished:
            progress.finished = True
        elif progress.stopped:
            self._llm.llm_engine.abort_request([output.request_id])

    def _hand_over(self, tickets: Iterable[int]) -> dict[int, Progress]:
        """The first of the peers answers for them all."""
        leaving = {ticket: self._unfinished.pop(ticket).progress for ticket in tickets}
        return leaving if self._peers.rank() == 0 else {}

    def _wake_cache(self) -> None:
        if not self._has_cache:
            self._llm.wake_up(tags=["kv_cache"])
            self._has_cache = True

    def _adapted(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """vLLM gives log-probs either before the temperature or after top-k and top-p. We need them between.

        Logits are linear in the final norm's weight, so that takes the temperature, and vLLM samples at 1.
        """
        for name, tensor in tensors:
            yield name, tensor.float() / self._sampling.temperature if name == FINAL_NORM else tensor
            if self._tied and name == EMBEDDING:
                yield HEAD, tensor

    def _parameters(self, assignment: Assignment, stop_ids: Sequence[int]) -> Any:
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        sampling, request, done = self._sampling, assignment.request, len(assignment.sampled)
        return SamplingParams(
            # An int64. From the same seed, vLLM's V1 runner would repeat a resumed response's first noise.
            seed=(request.seed + done * SEED_STRIDE) % 2**63,
            temperature=0.0 if request.greedy else 1.0,
            top_k=max(sampling.top_k, 0),
            top_p=sampling.top_p,
            min_p=sampling.min_p,
            max_tokens=assignment.most_tokens(self._settings, self._max_length) - done,
            ignore_eos=True,  # our list is the only one
            stop_token_ids=list(stop_ids),
            logprobs=0,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,  # an abort returns nothing, so tokens are kept as they come
        )
