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
    temperature: NonNegative = 1.0
    top_p: Annotated[Positive, Field(le=1)] = 1.0
    top_k: Int = -1  # 0 or less: off
    min_p: Fraction = 0.0
    seed: Seed = 0  # unset: the run's seed
    ignore_eos: bool = False  # the two keys below still hold
    stop: Annotated[tuple[str, ...], BeforeValidator(_stop_strings)] = ()
    stop_token_ids: Counts = ()


class VllmSettings(Section):
    """The keys that only vLLM reads."""

    infer_tensor_parallel_size: Neutral[Size] = 1
    infer_pipeline_parallel_size: Neutral[Size] = 1
    infer_expert_parallel_size: Neutral[Size] = 1  # TP groups that share one set of experts: vLLM's DP size
    enable_expert_parallel: Neutral[bool] = False
    gpu_memory_utilization: Neutral[Annotated[Positive, Field(le=1)]] = 0.5
    enable_prefix_caching: Neutral[bool] = True
    enforce_eager: Neutral[bool] = True
    enable_cpu_binding: Neutral[bool] = False
    expert_map_path: Neutral[str | None] = None
    expert_counts_path: Neutral[str | None] = None
    # Run folders store these two, so they load. A rule refuses to train with the first.
    eplb_token_collects: Neutral[bool] = False
    eplb_token_save_path: Neutral[str] = "./"

    @property
    def ranks_per_engine(self) -> int:
        return self.infer_tensor_parallel_size * self.infer_expert_parallel_size

    @property
    def spreads_experts(self) -> bool:
        return self.enable_expert_parallel or self.infer_expert_parallel_size > 1


class GenerateConfig(VllmSettings):
    backend: Neutral[Literal["auto", "builtin", "vllm"]] = "auto"
    dtype: Literal["bfloat16", "float16", "float32"] = "bfloat16"  # unset: the training dtype
    max_model_len: Size | None = None
    max_num_seqs: Neutral[Size | None] = None
    max_num_batched_tokens: Neutral[Size] = 2048
    trust_remote_code: Neutral[bool] = False
    offload_train_param: Neutral[bool] = False
    offload_train_grad: Neutral[bool] = False
    offload_train_optimizer: Neutral[bool] = False
    sampling_config: SamplingConfig = SamplingConfig()

    def prefers_vllm(self, device: str) -> bool:
        """Under `auto` the launch takes it only if it is installed."""
        return self.backend == "vllm" or (self.backend == "auto" and device != "cpu")

    @property
    def offloaded(self) -> tuple[str, ...]:
        """The parts of the training state that leave the device during rollout."""
        parts = ("param", "grad", "optimizer")
        return tuple(part for part in parts if getattr(self, f"offload_train_{part}"))
