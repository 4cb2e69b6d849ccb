"""The keys of generate_config."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from mindspeed_rl_port.config.schema.section import Neutral, Section
from mindspeed_rl_port.config.schema.values import (
    Counts,
    Fraction,
    Int,
    NonNegative,
    Positive,
    Seed,
    Size,
    as_list,
)


def _stop_strings(value: Any) -> Any:
    """Unquoted, YAML reads `1.` as 1.0 and `No` as false, and the text is then lost."""
    for string in (strings := as_list(value)):
        if type(string) not in (str, int):
            raise ValueError('should be strings in double quotes, such as ["</answer>", "\\n\\n"]')
        if string == "":
            raise ValueError("should have no empty string, which would end every response at once")
    return strings


class SamplingConfig(Section):
    max_tokens: Size = 128
    """The longest response. With an agent, it bounds each turn."""
    temperature: NonNegative = 1.0
    """It must be above 0. It divides the trainer's logits too."""
    top_p: Annotated[Positive, Field(le=1)] = 1.0
    """Sample from the likeliest tokens that add up to this probability."""
    top_k: Int = -1
    """Sample from so many of the likeliest tokens. 0 or less is off."""
    min_p: Fraction = 0.0
    """Leave out tokens below this share of the likeliest one's probability."""
    seed: Seed = 0
    """The seed of sampling. Default: the run's seed."""
    ignore_eos: bool = False
    """The model's EOS tokens end no response. The next two keys still hold."""
    stop: Annotated[tuple[str, ...], BeforeValidator(_stop_strings)] = ()
    """Strings that end a response. The token that completes one is trained."""
    stop_token_ids: Counts = ()
    """Token ids that end a response, besides the model's EOS tokens."""


class VllmSettings(Section):
    """The keys that only vLLM reads."""

    infer_tensor_parallel_size: Neutral[Size] = 1
    """vLLM's TP. It must divide the heads and the FFN sizes, and may exceed the KV heads."""
    infer_pipeline_parallel_size: Neutral[Size] = 1
    """Only 1 is supported."""
    infer_expert_parallel_size: Neutral[Size] = 1
    """The TP groups that share one set of experts. This is vLLM's `data_parallel_size`."""
    enable_expert_parallel: Neutral[bool] = False
    """Spread whole experts over the ranks, and do not cut each. The key above implies it."""
    gpu_memory_utilization: Neutral[Annotated[Positive, Field(le=1)]] = 0.5
    """The share of a device for vLLM's weights and KV cache."""
    enable_prefix_caching: Neutral[bool] = True
    """Let a group's samples share their prompt's cache."""
    enforce_eager: Neutral[bool] = True
    """False lets vLLM capture device graphs for decoding."""
    enable_cpu_binding: Neutral[bool] = False
    """Ascend, on Arm hosts: let vllm-ascend pin each rank's whole process to some cores."""
    expert_map_path: Neutral[str | None] = None
    """Ascend: a map of experts to devices, as `msrl eplb` makes it."""
    expert_counts_path: Neutral[str | None] = None
    """Ascend: a folder for the counts of each expert's tokens, which `msrl eplb` reads."""
    # Run folders store these two, so they load. A rule refuses to train with the first.
    eplb_token_collects: Neutral[bool] = False
    """Refused. Use `expert_counts_path`."""
    eplb_token_save_path: Neutral[str] = "./"
    """It has no effect. Use `expert_counts_path`."""

    @property
    def ranks_per_engine(self) -> int:
        return self.infer_tensor_parallel_size * self.infer_expert_parallel_size

    @property
    def spreads_experts(self) -> bool:
        return self.enable_expert_parallel or self.infer_expert_parallel_size > 1


class GenerateConfig(VllmSettings):
    backend: Neutral[Literal["auto", "builtin", "vllm"]] = "auto"
    """`auto` takes vLLM on an accelerator where it is installed, and otherwise the built-in sampler."""
    dtype: Literal["bfloat16", "float16", "float32"] = "bfloat16"
    """The sampler's precision. Default: that of training."""
    max_model_len: Size | None = None
    """The most tokens of a prompt and its response together."""
    max_num_seqs: Neutral[Size | None] = None
    """The responses that are decoded at once. Default: automatic."""
    max_num_batched_tokens: Neutral[Size] = 2048
    """The tokens of prompts that are computed in one step."""
    trust_remote_code: Neutral[bool] = False
    """Let a tokenizer run its own code."""
    offload_train_param: Neutral[bool] = False
    """Move the roles' weights to the host during rollout, and while another role works."""
    offload_train_grad: Neutral[bool] = False
    """Free the gradient buffers at those times."""
    offload_train_optimizer: Neutral[bool] = False
    """Move the master weights and Adam's moments to the host at those times."""
    sampling_config: SamplingConfig = SamplingConfig()

    def prefers_vllm(self, device: str) -> bool:
        """Under `auto` the launch takes it only if it is installed."""
        return self.backend == "vllm" or (self.backend == "auto" and device != "cpu")

    @property
    def offloaded(self) -> tuple[str, ...]:
        """The parts of the training state that leave the device during rollout."""
        parts = ("param", "grad", "optimizer")
        return tuple(part for part in parts if getattr(self, f"offload_train_{part}"))
