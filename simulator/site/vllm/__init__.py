"""A strict stand-in for vLLM 0.35, with its traps. It computes with transformers.

Each rank keeps only its own part of each weight, experts transposed as on Ascend. Sleep destroys them.
The prefix cache outlives everything but a reset. Log-probs come before the temperature.
"""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

from mindspeed_rl_port.models.architecture import published_tensors

engines = []


@dataclass
class SamplingParams:
    seed: int
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    max_tokens: int = 16
    ignore_eos: bool = False
    stop_token_ids: tuple = ()
    logprobs: int | None = None
    detokenize: bool = True

    def __post_init__(self):
        assert -(2**63) <= self.seed < 2**63 and self.max_tokens > 0 and not self.detokenize
        assert (self.top_p, self.min_p) == (1, 0), "not imitated"


class LLM:
    def __init__(self, model, tensor_parallel_size, data_parallel_size, enable_expert_parallel, **options):
        assert options["distributed_executor_backend"] == "external_launcher" and dist.is_initialized()
        assert (
            os.environ["VLLM_NO_USAGE_STATS"] == "1" and os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] == "0"
        )
        assert int(os.environ["RANK"]) // tensor_parallel_size < data_parallel_size
        assert options["logprobs_mode"] == "raw_logprobs"
        assert json.loads(Path(model, "config.json").read_text())["architectures"]
        self.options, self.spreads_experts = options, enable_expert_parallel
        self.tp, _ = dist.new_subgroups(tensor_parallel_size)
        self.ep, _ = dist.new_subgroups(tensor_parallel_size * data_parallel_size)
        self.model = AutoModelForCausalLM.from_config(
            AutoConfig.from_pretrained(model), dtype=torch.float32, experts_implementation="eager"
        ).eval()
        self.parts, self.asleep, self.prefixes = {}, set(), {}
        self.resets_succeed = True
        engines.append(self)

    def sleep(self, level):
        assert level == 2 and not self.asleep
        self.asleep = {"weights", "kv_cache"}
        self.parts = {name: torch.full_like(part, torch.nan) for name, part in self.parts.items()}

    def wake_up(self, tags):
        assert set(tags) <= self.asleep
        self.asleep -= set(tags)

    def reset_prefix_cache(self):
        if self.resets_succeed:
            self.prefixes.clear()
        return self.resets_succeed

    def collective_rpc(self, method, kwargs):
        assert method == "reload_weights" and "weights" not in self.asleep
        pending = list(kwargs["weights_iterator"])  # vLLM holds on to tensors until their layer is whole
        self.order = [name for name, _ in pending]
        for name, tensor in pending:
            if expert := re.search(r"\.experts\.(\d+)\.", name):
                if not self.spreads_experts:
                    self.parts[name] = tensor.tensor_split(self.tp.size())[self.tp.rank()].T.clone()
                elif int(expert[1]) % self.ep.size() == self.ep.rank():
                    self.parts[name] = tensor.T.clone()
            else:
                self.parts[name] = tensor.tensor_split(self.tp.size())[self.tp.rank()].clone()

    def whole_weights(self):
        """Put together from the parts that the ranks of this engine hold."""
        held = _gather(self.parts, self.ep)
        peers = held[self.ep.rank() - self.tp.rank() :][: self.tp.size()]
        whole = {}
        for name in sorted({name for parts in held for name in parts}):
            is_expert = ".experts." in name
            holders = held if is_expert and self.spreads_experts else peers
            whole[name] = torch.cat([p[name].T if is_expert else p[name] for p in holders if name in p])
        return whole

    @torch.no_grad()
    def generate(self, prompts, parameters, use_tqdm):
        assert not self.asleep and not use_tqdm
        asked = (prompts, parameters)
        assert all(theirs == asked for theirs in _gather(asked, self.tp)), "vLLM would hang"
        whole = self.whole_weights()
        for name, tensor in published_tensors(self.model.state_dict()):
            tensor.copy_(whole[name])
        return [
            SimpleNamespace(outputs=[self._complete(prompt["prompt_token_ids"], settings)])
            for prompt, settings in zip(prompts, parameters, strict=True)
        ]

    def _complete(self, prompt, settings):
        assert len(prompt) + settings.max_tokens <= self.options["max_model_len"]
        generator = torch.Generator().manual_seed(settings.seed)
        stops = [*settings.stop_token_ids, *([] if settings.ignore_eos else [self.model.config.eos_token_id])]
        ids, log_probs = [], []
        while len(ids) < settings.max_tokens and not (ids and ids[-1] in stops):
            logits = self.model(torch.tensor([prompt + ids])).logits[0, -1]
            if not ids and self.options["enable_prefix_caching"]:
                logits = self.prefixes.setdefault(tuple(prompt), logits)
            top = logits.topk(settings.top_k or len(logits))
            place = 0
            if settings.temperature:
                place = torch.multinomial(
                    (top.values / settings.temperature).softmax(0), 1, generator=generator
                )
            ids.append(int(top.indices[place]))
            log_probs.append({ids[-1]: SimpleNamespace(logprob=float(logits.log_softmax(0)[ids[-1]]))})
        return SimpleNamespace(token_ids=ids, logprobs=None if settings.logprobs is None else log_probs)


def _gather(value, group):
    values = [None] * group.size()
    dist.all_gather_object(values, value, group=group)
    return values
