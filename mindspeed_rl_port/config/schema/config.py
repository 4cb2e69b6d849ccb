"""The typed config of a run. Fields carry the YAML keys' names.

A field marked "unset:" has a default that depends on other keys. `resolve.py` fills it in, so a loaded
config never shows the placeholder.
"""

from typing import Annotated, Any, Literal, NamedTuple

from omegaconf import OmegaConf
from pydantic import Field

from mindspeed_rl_port.config.references import References, as_written
from mindspeed_rl_port.config.schema.block import ModelBlock
from mindspeed_rl_port.config.schema.data import DataSettings
from mindspeed_rl_port.config.schema.fields import (
    BelowOne,
    Count,
    Counts,
    Float,
    Floats,
    Fraction,
    Int,
    Names,
    NonNegative,
    Positive,
    Section,
    Seed,
    Size,
)
from mindspeed_rl_port.config.schema.generation import GenerateConfig
from mindspeed_rl_port.config.schema.profiling import ProfilerConfig
from mindspeed_rl_port.config.schema.role import DeviceSettings, KernelSettings
from mindspeed_rl_port.config.schema.run import SavingSettings
from mindspeed_rl_port.config.schema.trackers import TrackerSettings

Algorithm = Literal["grpo", "dapo", "ppo", "dpo", "sft"]
BatchKind = Literal[
    "update", "actor_forward", "ref_forward", "critic_update", "critic_forward", "reward_forward"
]

OFFLINE_ALGORITHMS = ("dpo", "sft")
ROLE_SECTIONS = {
    "actor": "actor_config",
    "ref": "ref_config",
    "critic": "critic_config",
    "reward": "reward_config",
}
ROLE_RESOURCES = {
    "actor": "actor_resource",
    "ref": "reference_resource",
    "critic": "critic_resource",
    "reward": "reward_resource",
}
POLICY_LOSSES = ("ppo", "gspo", "cispo")
ADVANTAGE_ESTIMATORS = ("group_norm", "gae", "rloo", "dr_grpo")
VERIFIER_NAMES = (
    "final_answer",
    "base_acc",
    "math_17k_acc",
    "acc_for_ppo",
    "math_verify_reward",
    "acc_for_dapo",
    "retool_reward",
    "acc",
    "format",
    "strict_format",
    "step",
)
SMALLEST_DEFAULT_BUDGET = 2048
OFFLINE_SEQ_LENGTH = 2048


class BatchLimits(NamedTuple):
    """What one micro-batch may hold. None is no limit; at least one of the two is set."""

    max_tokens: int | None
    max_sequences: int | None


class RunSettings(SavingSettings, DataSettings, DeviceSettings):
    """Keys that hold for the whole run. Every role carries the actor's values."""

    global_batch_size: Size = 32
    train_iters: Count = 100
    seed: Seed = 1234
    device: Literal["auto", "cpu", "cuda", "npu"] = "auto"
    hardware: str | None = None

    eval_interval: Count = 0
    eval_iters: Count | None = None

    dpo_loss_type: Literal["sigmoid", "hinge", "ipo"] = "sigmoid"
    dpo_label_smoothing: Annotated[NonNegative, Field(lt=0.5)] = 0.0
    ref_model: str | None = None
    refer_model_iter: Count | None = None  # of a per-rank ref_model. None: its newest


class RoleConfig(RunSettings, ModelBlock, KernelSettings):
    """One model of the run: its weights, parallel layout and optimizer."""

    load: str = ""  # unset: tokenizer_name_or_path
    tokenizer_name_or_path: str = ""  # unset: load
    bf16: bool = True
    init_method_std: Positive = 0.02
    hidden_dropout: BelowOne = 0.0
    moe_aux_loss_coeff: NonNegative = 0.0
    moe_router_load_balancing_type: str = "aux_loss"
    seq_aux: bool = False

    lr: NonNegative = 1e-6
    min_lr: NonNegative = 0.0
    lr_decay_style: Literal["constant", "linear", "cosine", "inverse-square-root"] = "linear"
    lr_warmup_fraction: BelowOne = 0.0
    weight_decay: NonNegative = 0.01
    clip_grad: NonNegative = 1.0
    adam_beta1: BelowOne = 0.9
    adam_beta2: BelowOne = 0.999
    adam_eps: Positive = 1e-8

    num_ranks: Size = 1  # not a key: it comes from rl_config's *_resource
    micro_batch_size: Size | None = None
    tensor_model_parallel_size: Size = 1
    sequence_parallel: bool = False  # always false at TP 1
    pipeline_model_parallel_size: Size = 1
    num_layer_list: Counts | None = None
    noop_layers: Counts = ()
    num_layers_per_virtual_pipeline_stage: Size | None = None
    context_parallel_size: Size = 1
    context_parallel_algo: Literal["ulysses_cp_algo", "megatron_cp_algo", "hybrid_cp_algo"] = (
        "ulysses_cp_algo"
    )
    ulysses_degree_in_cp: Size | None = None
    attention_mask_type: Literal["causal", "general"] = "causal"
    expert_model_parallel_size: Size = 1
    moe_tp_extend_ep: bool = False

    recompute_granularity: Literal["full", "selective"] | None = None
    recompute_method: Literal["block", "uniform"] | None = None
    recompute_num_layers: Size | None = None
    recompute_activation_function: bool = False
    use_distributed_optimizer: bool = False
    overlap_grad_reduce: bool = False
    overlap_param_gather: bool = False
    ddp_bucket_size: Size | None = None
    swap_optimizer: bool = False
    swap_attention: bool = False

    # Implied by use_remove_padding, each with its older spelling. Only the rules read them.
    reset_attention_mask: bool | None = None
    reset_position_ids: bool | None = None
    no_pad_to_seq_lengths: bool | None = None
    variable_seq_lengths: bool | None = None

    @property
    def ranks_per_replica(self) -> int:
        return (
            self.tensor_model_parallel_size * self.pipeline_model_parallel_size * self.context_parallel_size
        )

    @property
    def data_parallel_size(self) -> int:
        return self.num_ranks // self.ranks_per_replica

    @property
    def ulysses_size(self) -> int:
        if self.context_parallel_algo == "ulysses_cp_algo" or self.context_parallel_size == 1:
            return self.context_parallel_size
        hybrid = self.context_parallel_algo == "hybrid_cp_algo"
        return self.ulysses_degree_in_cp if hybrid and self.ulysses_degree_in_cp else 1

    @property
    def ring_size(self) -> int:
        return self.context_parallel_size // self.ulysses_size


class Resource(Section):
    num_npus: Size | None = None


class IntegratedModeConfig(Section):
    ref_model_load_path: str | None = None


class CommonRLSettings(TrackerSettings):
    """The keys of rl_config that DPO and SFT read too."""

    token_level_loss: bool = True  # unset, with GSPO: false
    beta: Positive = 0.1

    use_integrated_worker: bool = True
    integrated_mode_config: IntegratedModeConfig = IntegratedModeConfig()
    actor_resource: Resource = Resource()
    reference_resource: Resource = Resource()
    runtime_env_path: str = "configs/envs/runtime_env.yaml"  # this one may be missing
    hccl_buffersize: Size | None = None  # MiB

    use_remove_padding: bool = True
    share_prompt: bool = True  # unset: true wherever it is exact
    use_dynamic_bsz: bool = False
    max_packing_token_size: Size | None = None
    update_max_packing_token_size: Size | None = None
    actor_max_packing_token_size: Size | None = None
    ref_max_packing_token_size: Size | None = None
    dynamic_max_batch_size: Size | None = None
    update_dynamic_max_batch_size: Size | None = None
    actor_dynamic_max_batch_size: Size | None = None
    ref_dynamic_max_batch_size: Size | None = None
    actor_forward_micro_batch_size: Size | None = None
    ref_forward_micro_batch_size: Size | None = None


class RLConfig(CommonRLSettings):
    n_samples_per_prompt: Size = 1
    max_prompt_length: Annotated[Int, Field(ge=2)] = 512
    mini_batch_size: Size = 0  # prompts. unset: the whole batch, which also caps it
    epochs: Size = 1
    shuffle_mini_batch: bool = False

    adv_estimator: str = "group_norm"  # unset, for PPO: gae
    policy_loss: str = "ppo"
    clip_ratio: NonNegative = 0.2
    clip_higher_enable: bool = False
    clip_ratio_low: NonNegative = 0.1
    clip_ratio_high: NonNegative = 0.1
    clip_ratio_dual: Annotated[Float, Field(gt=1)] | None = None
    importance_sampling_cap: Positive | None = None
    entropy_coeff: Float = 0.0

    init_kl_coef: NonNegative = 0.01  # unset, for DAPO: 0. For PPO without use_kl_in_reward: always 0
    kl_penalty: Literal["kl", "abs", "mse", "low_var_kl"] = "low_var_kl"
    use_kl_in_reward: bool = False
    kl_ctrl_type: Literal["fixed", "adaptive"] = "fixed"
    kl_target: Positive = 100.0
    kl_horizon: Size = 1000

    gamma: Fraction = 1.0
    lam: Fraction = 0.95
    cliprange_value: NonNegative = 0.5
    critic_warmup: Count = 0
    critic_resource: Resource = Resource()

    rule_reward: bool = True
    verifier_function: Annotated[Names, Field(min_length=1)] = ("final_answer",)
    verifier_weight: Floats = ()  # unset: 1 for each verifier
    verifier_parallel: Size | None = None
    verifier_timeout: Positive = 30.0
    reward_model_weight: Float = 1.0
    reward_resource: Resource = Resource()

    overlong_buffer_enable: bool = False
    overlong_buffer: Count = 0
    overlong_buffer_penalty_factor: NonNegative = 1.0
    rollout_max_tokens: Size = 0  # unset: sampling_config.max_tokens
    filter_groups_enable: bool = False
    filter_groups_metric: str = ""  # unset: the first verifier
    filter_groups_max_batches: Int = 1  # 0 or less: no limit
    filter_groups_train_batch_size: Size = 0  # unset: global_batch_size
    max_empty_iterations: Size = 3

    eval_samples: Size = 1
    log_rollouts: Count | Literal["all"] = 8

    @property
    def clip_range(self) -> tuple[float, float]:
        if self.clip_higher_enable:
            return self.clip_ratio_low, self.clip_ratio_high
        return self.clip_ratio, self.clip_ratio


class Config(Section):
    """A resolved run. A role that the run does not use is None."""

    algorithm: Algorithm
    actor: RoleConfig
    ref: RoleConfig | None
    critic: RoleConfig | None
    reward: RoleConfig | None
    rl: RLConfig
    generate: GenerateConfig
    profiler: ProfilerConfig = ProfilerConfig()

    # How the config was written. None of it changes the run, so equality leaves it out.
    source: str = Field(default="", exclude=True)
    hints: tuple[str, ...] = Field(default=(), exclude=True)  # stated keys that have no effect
    stated: dict[str, Any] = Field(default_factory=dict, exclude=True)  # keys of any section, as written
    warnings: tuple[str, ...] = Field(default=(), exclude=True)
    references: References = Field(default_factory=dict, exclude=True)  # text from the environment

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and self.model_dump() == other.model_dump()

    @property
    def on_policy(self) -> bool:
        return self.algorithm not in OFFLINE_ALGORITHMS

    @property
    def may_use_vllm(self) -> bool:
        """`backend: auto` is settled only at launch, by what is installed."""
        backend = self.generate.backend
        return self.on_policy and (backend == "vllm" or (backend == "auto" and self.actor.device != "cpu"))

    @property
    def roles(self) -> dict[str, RoleConfig]:
        """The roles in use, by name: actor, ref, critic, reward."""
        return {name: getattr(self, name) for name in ROLE_SECTIONS if getattr(self, name) is not None}

    @property
    def trained_roles(self) -> dict[str, RoleConfig]:
        return {name: role for name, role in self.roles.items() if name in ("actor", "critic")}

    @property
    def max_prompt_tokens(self) -> int:
        """The longest prompt kept: RL drops those of max_prompt_length or more, then cuts to seq_length."""
        if not self.on_policy:
            return self.max_sample_tokens - 1
        kept = self.rl.max_prompt_length - 1
        return min(kept, self.actor.seq_length or kept)

    @property
    def max_sample_tokens(self) -> int:
        """The longest prompt plus response."""
        if not self.on_policy:
            assert self.actor.seq_length is not None
            return self.actor.seq_length
        longest = self.max_prompt_tokens + self.generate.sampling_config.max_tokens
        return min(longest, self.generate.max_model_len or longest)

    @property
    def sequences_per_row(self) -> int:
        """A DPO pair is two sequences that always share a micro-batch."""
        return 2 if self.algorithm == "dpo" else 1

    def batch_limits(self, kind: BatchKind, preferred_tokens: int | None = None) -> BatchLimits:
        """`preferred_tokens` may lower the default budget, and never one that the user has set."""
        rl = self.rl
        role, rows, tokens, dynamic_rows = {
            "update": (self.actor, None, rl.update_max_packing_token_size, rl.update_dynamic_max_batch_size),
            "actor_forward": (
                self.actor,
                rl.actor_forward_micro_batch_size,
                rl.actor_max_packing_token_size,
                rl.actor_dynamic_max_batch_size,
            ),
            "ref_forward": (
                self.ref,
                rl.ref_forward_micro_batch_size,
                rl.ref_max_packing_token_size,
                rl.ref_dynamic_max_batch_size,
            ),
            "critic_update": (self.critic, None, None, None),
            "critic_forward": (self.critic, None, None, None),
            "reward_forward": (self.reward, None, None, None),
        }[kind]
        assert role is not None, f"this run has no {kind} pass"
        rows = rows or role.micro_batch_size
        if rows and not rl.use_dynamic_bsz:
            return BatchLimits(None, rows * self.sequences_per_row)
        default_tokens = max(SMALLEST_DEFAULT_BUDGET, self.max_sample_tokens * self.sequences_per_row)
        default_tokens = min(default_tokens, preferred_tokens or default_tokens)
        rows = dynamic_rows or rl.dynamic_max_batch_size
        return BatchLimits(
            tokens or rl.max_packing_token_size or default_tokens,
            rows * self.sequences_per_row if rows else None,
        )

    def to_yaml(self) -> str:
        """A config file that needs no other file and loads to an equal Config."""
        run_keys = set(RunSettings.model_fields)
        stage = f"ray_{self.algorithm}" if self.on_policy else self.algorithm
        sections = {"megatron_training": {"stage": stage, **_dump(self.actor, include=run_keys)}}
        for name, role in self.roles.items():
            sections[ROLE_SECTIONS[name]] = _dump(role, exclude={"num_ranks", *run_keys})
        sections["rl_config"] = _dump(self.rl)
        # What only follows the actor is left out, so that it still follows when the file is edited.
        for name, role in self.roles.items():
            if name != "actor" and self.rl.use_integrated_worker and role.num_ranks == self.actor.num_ranks:
                del sections["rl_config"][ROLE_RESOURCES[name]]
        own_weights = self.actor.ref_model or self.rl.integrated_mode_config.ref_model_load_path
        if not own_weights and sections.get("ref_config") == sections["actor_config"]:
            del sections["ref_config"]
        sections["generate_config"] = _dump(self.generate)
        if self.profiler.integrated.profile:
            sections["profiler_config"] = _dump(self.profiler)
        return OmegaConf.to_yaml(as_written(sections, self.references))


def _dump(section: Section, **selection: Any) -> dict[str, Any]:
    values = section.model_dump(mode="json", exclude_none=True, **selection)
    return {key: value for key, value in values.items() if value not in ({}, [])}
