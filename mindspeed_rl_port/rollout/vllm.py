"""vLLM inside the actor's processes, on their process group but in a layout of its own."""

import copy
import itertools
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedConfig

from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.devices.vllm_platform import (
    prepare_reload,
    vllm_environment,
    vllm_options,
    watch_routers,
)
from mindspeed_rl_port.errors import RunError
from mindspeed_rl_port.families import shape_of
from mindspeed_rl_port.rollout.expert_counts import ExpertCounts
from mindspeed_rl_port.rollout.interruption import is_interrupted
from mindspeed_rl_port.rollout.requests import Completion, Request

EMBEDDING, FINAL_NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"
# vLLM's "dummy" under another name, because vllm-ascend ignores an expert map under that one.
LOAD_FORMAT = "streamed"
STEPS_BETWEEN_VOTES = 16


def environment_for_vllm(config: Config, hf: PreTrainedConfig, kind: str, rank: int) -> dict[str, str]:
    defaults = {
        "VLLM_HOST_IP": "127.0.0.1",  # or it asks the network for a route. Ray's ranks have their node's
        "VLLM_LOGGING_LEVEL": "ERROR",
    }
    return {
        **{name: os.environ.get(name, value) for name, value in defaults.items()},
        **vllm_environment(kind, config, shape_of(hf.to_dict())),
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_DP_SIZE": "1",  # read only where our argument is 1 too
        # vLLM derives its DP rank from this one, and its groups from the process group's real ranks.
        "RANK": str(rank % config.generate.ranks_per_engine),
        "LOCAL_RANK": os.environ.get("LOCAL_RANK", "0"),
    }


class VllmEngine:
    """Build it while the device is empty: vLLM sizes its KV cache by what it finds there."""

    def __init__(self, hf: PreTrainedConfig, config: Config, kind: str) -> None:
        from vllm import LLM
        from vllm.model_executor.model_loader import DummyModelLoader, register_model_loader

        settings = config.generate
        self._sampling, self._max_length = settings.sampling_config, config.max_sample_tokens
        self._peers, _ = dist.new_subgroups(settings.infer_tensor_parallel_size, backend="gloo")
        self._kind, self._has_cache = kind, True

        # A folder with no weights, and no generation_config.json to bring sampling defaults of its own.
        self._folder = tempfile.TemporaryDirectory(prefix="msrl-vllm-")
        hf = copy.deepcopy(hf)
        hf.architectures = [shape_of(hf.to_dict()).model_class]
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
            **vllm_options(kind, settings, Path(self._folder.name)),
        )
        self._counts = None
        if settings.expert_counts_path:
            self._counts = ExpertCounts(settings.expert_counts_path, shape_of(hf.to_dict()), kind)
            watch_routers(self._llm, self._counts.record)
        self.sleep()

    def load(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """The KV cache stays asleep, so the training weights may still be on the device."""
        stream = self._adapted(tensors)
        self._llm.wake_up(tags=["weights"])
        prepare_reload(self._kind, self._llm)
        # Unlike a model's load_weights, this redoes what kernels did to the weights, such as transposing.
        self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": stream})
        assert next(stream, None) is None, "vLLM left the weight stream early"
        if not self._llm.reset_prefix_cache():
            raise RunError(
                "vLLM kept prefixes that the old weights computed. "
                "Set generate_config.enable_prefix_caching=false."
            )

    def generate(self, requests: Sequence[Request], stop_ids: Sequence[int]) -> list[Completion]:
        """Tensor-parallel peers must run the same requests, so they pool theirs, and each keeps its own."""
        self._wake_cache()
        shares: list[Sequence[Request]] = [()] * self._peers.size()
        dist.all_gather_object(shares, requests, group=self._peers)
        rows = [(request, seed) for share in shares for request in share for seed in request.seeds]
        ids = self._llm.enqueue(
            [{"prompt_token_ids": request.prompt.tolist()} for request, _ in rows],
            [self._parameters(request, seed, stop_ids) for request, seed in rows],
            use_tqdm=False,
        )
        outputs = self._run(ids)
        if self._counts:
            self._counts.save()
        counts = [sum(len(request.seeds) for request in share) for share in shares]
        start = sum(counts[: self._peers.rank()])
        return [_completion(output.outputs[0]) for output in outputs[start:][: counts[self._peers.rank()]]]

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

    def _run(self, ids: list[str]) -> list[Any]:
        """The outputs in the order of their requests. An interruption leaves out the unfinished ones."""
        engine, outputs = self._llm.llm_engine, []
        for step in itertools.count(1):
            if step % STEPS_BETWEEN_VOTES == 0 and self._is_a_peer_interrupted():
                engine.abort_request(ids, internal=True)
            if not engine.has_unfinished_requests():  # a collective: a rank with none steps for its experts
                break
            outputs += [output for output in engine.step() if output.finished]
        return sorted(outputs, key=lambda output: int(output.request_id))

    def _is_a_peer_interrupted(self) -> bool:
        """Tensor-parallel peers must abort at the same step."""
        votes = torch.tensor(int(is_interrupted()))
        dist.all_reduce(votes, group=self._peers)
        return bool(votes)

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

    def _parameters(self, request: Request, seed: int, stop_ids: Sequence[int]) -> Any:
        from vllm import SamplingParams

        sampling = self._sampling
        return SamplingParams(
            seed=seed % 2**63,  # it is kept in an int64
            temperature=0.0 if request.greedy else 1.0,
            top_k=max(sampling.top_k, 0),
            top_p=sampling.top_p,
            min_p=sampling.min_p,
            max_tokens=min(sampling.max_tokens, self._max_length - len(request.prompt)),
            ignore_eos=True,  # our list is the only one
            stop_token_ids=[] if sampling.ignore_eos else list(stop_ids),
            logprobs=0,
            detokenize=False,
        )


def _completion(output: Any) -> Completion:
    log_probs = [step[token].logprob for token, step in zip(output.token_ids, output.logprobs, strict=True)]
    return Completion(np.array(output.token_ids, np.int32), np.array(log_probs, np.float32))
