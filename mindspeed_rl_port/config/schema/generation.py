"""The keys of generate_config."""

from typing import Annotated, Literal

from pydantic import Field

from mindspeed_rl_port.config.schema.fields import Fraction, Int, NonNegative, Positive, Section, Seed, Size


class SamplingConfig(Section):
    max_tokens: Size = 128
    temperature: NonNegative = 1.0
    top_p: Annotated[Positive, Field(le=1)] = 1.0
    top_k: Int = -1  # 0 or less: off
    min_p: Fraction = 0.0
    seed: Seed = 0  # unset: the run's seed
    ignore_eos: bool = False


class VllmSettings(Section):
    """The keys that only vLLM reads."""

    infer_tensor_parallel_size: Size = 1
    infer_pipeline_parallel_size: Size = 1
    infer_expert_parallel_size: Size = 1  # TP groups that share one set of experts: vLLM's DP size
    enable_expert_parallel: bool = False
    gpu_memory_utilization: Annotated[Positive, Field(le=1)] = 0.5
    enable_prefix_caching: bool = True
    enforce_eager: bool = True
    enable_cpu_binding: bool = False
    expert_map_path: str | None = None
    expert_counts_path: str | None = None
    # Run folders store these two, so they load. A rule refuses to train with the first.
    eplb_token_collects: bool = False
    eplb_token_save_path: str = "./"

    @property
    def ranks_per_engine(self) -> int:
        return self.infer_tensor_parallel_size * self.infer_expert_parallel_size

    @property
    def spreads_experts(self) -> bool:
        return self.enable_expert_parallel or self.infer_expert_parallel_size > 1


class GenerateConfig(VllmSettings):
    backend: Literal["auto", "builtin", "vllm"] = "auto"
    dtype: Literal["bfloat16", "float16", "float32"] = "bfloat16"  # unset: the training dtype
    max_model_len: Size | None = None
    max_num_seqs: Size | None = None
    max_num_batched_tokens: Size = 2048
    trust_remote_code: bool = False
    offload_train_param: bool = False
    offload_train_grad: bool = False
    offload_train_optimizer: bool = False
    sampling_config: SamplingConfig = SamplingConfig()

    @property
    def offloaded(self) -> tuple[str, ...]:
        """The parts of the training state that leave the device during rollout."""
        return tuple(
            part for part in ("param", "grad", "optimizer") if getattr(self, f"offload_train_{part}")
        )
