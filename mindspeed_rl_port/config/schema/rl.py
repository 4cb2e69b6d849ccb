"""The keys of rl_config."""

from typing import Annotated, Literal

from pydantic import Field

from mindspeed_rl_port.config.schema.agents import AgentSettings
from mindspeed_rl_port.config.schema.section import ByContent, IfOffline, Neutral, Section
from mindspeed_rl_port.config.schema.values import (
    Count,
    Float,
    Floats,
    Fraction,
    Int,
    Names,
    NonNegative,
    Positive,
    Size,
)

POLICY_LOSSES = ("ppo", "gspo", "cispo")
ADVANTAGE_ESTIMATORS = ("group_norm", "gae", "rloo", "dr_grpo")
MATHRULER_VERIFIERS = ("base_acc", "math_17k_acc", "acc_for_ppo")  # MindSpeed-RL grades these with mathruler
MATHS_VERIFIERS = (*MATHRULER_VERIFIERS, "math_verify_reward", "acc_for_dapo", "retool_reward", "acc")
LABEL_VERIFIERS = ("final_answer", *MATHS_VERIFIERS)  # they compare an answer with the row's label
VERIFIER_NAMES = (*LABEL_VERIFIERS, "format", "strict_format", "step")


class Resource(Section):
    num_npus: Size | None = None


class IntegratedModeConfig(Section):
    ref_model_load_path: str | None = None


class CommonRLSettings(Section):
    """The keys of rl_config that DPO and SFT read too."""

    use_tensorboard: Neutral[bool] = True
    use_wandb: Neutral[bool] = False
    wandb_project: Neutral[str] = "msrl"
    wandb_exp_name: Neutral[str | None] = None  # unset: the run folder's name
    wandb_save_dir: Neutral[str | None] = None  # unset: the run folder
    use_swanlab: Neutral[bool] = False
    swanlab_mode: Neutral[Literal["cloud", "online", "local", "offline", "disabled"] | None] = None
    swanlab_project: Neutral[str] = "msrl"
    swanlab_exp_name: Neutral[str | None] = None
    swanlab_save_dir: Neutral[str | None] = None

    token_level_loss: bool = True  # unset, with GSPO: false
    beta: IfOffline[Positive] = 0.1

    use_integrated_worker: Neutral[bool] = True
    share_backbone: Neutral[bool] = False  # unset: true with LoRA, unless the reference is set apart
    integrated_mode_config: Neutral[IntegratedModeConfig] = IntegratedModeConfig()
    actor_resource: Neutral[Resource] = Resource()
    reference_resource: Neutral[Resource] = Resource()
    runtime_env_path: Neutral[str] = "configs/envs/runtime_env.yaml"  # this one may be missing
    hccl_buffersize: Neutral[Size | None] = None  # MiB

    use_remove_padding: Neutral[bool] = True
    share_prompt: Neutral[bool] = True  # unset: true wherever it is exact
    use_dynamic_bsz: Neutral[bool] = False
    max_packing_token_size: Neutral[Size | None] = None
    update_max_packing_token_size: Neutral[Size | None] = None
    actor_max_packing_token_size: Neutral[Size | None] = None
    ref_max_packing_token_size: Neutral[Size | None] = None
    dynamic_max_batch_size: Neutral[Size | None] = None
    update_dynamic_max_batch_size: Neutral[Size | None] = None
    actor_dynamic_max_batch_size: Neutral[Size | None] = None
    ref_dynamic_max_batch_size: Neutral[Size | None] = None
    actor_forward_micro_batch_size: Neutral[Size | None] = None
    ref_forward_micro_batch_size: Neutral[Size | None] = None


class RewardSettings(Section):
    rule_reward: bool = True  # unset, with an environment: whether verifier_function is set
    verifier_function: Annotated[Names, Field(min_length=1)] = ("final_answer",)
    verifier_weight: Floats = ()  # unset: 1 for each verifier
    verifier_failure_score: Float | None = None  # unset: the sample is left out
    verifier_parallel: Neutral[Size | None] = None  # calls of plain functions at once, each in a process
    verifier_concurrency: Neutral[Size | None] = None  # calls of each async function at once
    verifier_timeout: Neutral[Positive] = 30.0
    verifier_retries: Neutral[Count] = 0
    reward_model_weight: Float = 1.0
    reward_resource: Neutral[Resource] = Resource()

    @property
    def compares_with_label(self) -> bool:
        return self.rule_reward and not set(LABEL_VERIFIERS).isdisjoint(self.verifier_function)


class RLConfig(AgentSettings, RewardSettings, CommonRLSettings):
    n_samples_per_prompt: Size = 1
    max_prompt_length: ByContent[Annotated[Int, Field(ge=2)]] = 512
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
    importance_sampling_cap: Positive | None = None  # unset, with stale samples and no range: 2
    importance_sampling_range: Floats = ()  # lowest and highest. A token whose weight is outside it gets 0
    entropy_coeff: Float = 0.0
    routing_replay: bool = False  # the actor trains with the experts that the sampler chose

    max_staleness: Count = 0  # the versions of the weights that a trained token may lag
    groups_in_flight: Size | None = None  # started and not yet trained. Unset: two batches
    rollout_resource: Neutral[Resource] = Resource()

    init_kl_coef: NonNegative = 0.01  # unset, for DAPO or with a teacher: 0. See resolve.py for PPO
    kl_penalty: Literal["kl", "abs", "mse", "low_var_kl"] = "low_var_kl"
    use_kl_in_reward: bool = False
    kl_ctrl_type: Literal["fixed", "adaptive"] = "fixed"
    kl_target: Positive = 100.0
    kl_horizon: Size = 1000

    gamma: Fraction = 1.0
    lam: Fraction = 0.95
    cliprange_value: NonNegative = 0.5
    critic_warmup: Count = 0
    critic_resource: Neutral[Resource] = Resource()

    distill_coef: NonNegative = 1.0  # with a teacher
    teacher_resource: Neutral[Resource] = Resource()

    overlong_buffer_enable: bool = False
    overlong_buffer: Count = 0
    overlong_buffer_penalty_factor: NonNegative = 1.0
    rollout_max_tokens: Size = 0  # unset: the longest response
    filter_groups_enable: bool = False
    filter_groups_metric: str = ""  # unset: the first verifier
    filter_groups_max_batches: Int = 1  # 0 or less: no limit
    filter_groups_train_batch_size: Size = 0  # unset: global_batch_size
    max_empty_iterations: Neutral[Size] = 3

    eval_samples: Neutral[Size] = 1
    log_rollouts: Neutral[Count | Literal["all"]] = 8

    @property
    def clip_range(self) -> tuple[float, float]:
        if self.clip_higher_enable:
            return self.clip_ratio_low, self.clip_ratio_high
        return self.clip_ratio, self.clip_ratio


ON_POLICY_KEYS = RLConfig.model_fields.keys() - CommonRLSettings.model_fields
