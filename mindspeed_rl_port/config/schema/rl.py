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
    """Write the metrics to `tensorboard/` in the run folder."""
    use_wandb: Neutral[bool] = False
    """Send the metrics and the config to wandb."""
    wandb_project: Neutral[str] = "msrl"
    """The project in wandb."""
    wandb_exp_name: Neutral[str | None] = None
    """The run's name in wandb. Default: the run folder's name."""
    wandb_save_dir: Neutral[str | None] = None
    """Where wandb keeps its local files. Default: the run folder."""
    use_swanlab: Neutral[bool] = False
    """Send the metrics and the config to SwanLab."""
    swanlab_mode: Neutral[Literal["cloud", "online", "local", "offline", "disabled"] | None] = None
    """Where SwanLab records. `online` is the same as `cloud`. Default: SwanLab's own."""
    swanlab_project: Neutral[str] = "msrl"
    """The project in SwanLab."""
    swanlab_exp_name: Neutral[str | None] = None
    """The run's name in SwanLab. Default: the run folder's name."""
    swanlab_save_dir: Neutral[str | None] = None
    """Where SwanLab keeps its local files. Default: in the run folder."""

    token_level_loss: bool = True
    """Average the loss over the mini-batch's tokens. False averages each sequence's mean.
    Default: `true`, but `false` with GSPO."""
    beta: IfOffline[Positive] = 0.1
    """DPO's beta. The weight of the KL term, which TRL's GRPO calls `beta`, is `init_kl_coef`."""

    use_integrated_worker: Neutral[bool] = True
    """All roles share the actor's devices. False gives each role its own."""
    share_backbone: Neutral[bool] = False
    """The actor, with its adapters off, is the reference.
    Default: `true` with LoRA, unless the reference is set apart."""
    integrated_mode_config: Neutral[IntegratedModeConfig] = IntegratedModeConfig()
    """Another place for `megatron_training.ref_model`."""
    actor_resource: Neutral[Resource] = Resource()
    """The actor's ranks, on any device and on all nodes together.
    Default: TP x PP x CP, or torchrun's world size."""
    reference_resource: Neutral[Resource] = Resource()
    """The reference's ranks. Default: the actor's, or on devices of its own its TP x PP x CP."""
    runtime_env_path: Neutral[str] = "configs/envs/runtime_env.yaml"
    """A file of environment variables for every rank. The default file may be missing."""
    hccl_buffersize: Neutral[Size | None] = None
    """On Ascend, the MiB of each communicator's buffer. It is raised where vLLM needs more.
    Default: `HCCL_BUFFSIZE`, or else 200."""

    use_remove_padding: Neutral[bool] = True
    """Pack sequences into one stream, with no padding between them."""
    share_prompt: Neutral[bool] = True
    """Compute each shared prefix once. Default: `true` wherever that is exact."""
    use_dynamic_bsz: Neutral[bool] = False
    """Fill micro-batches by the token budget, even where `micro_batch_size` is set."""
    max_packing_token_size: Neutral[Size | None] = None
    """The token budget of a micro-batch, before the CP split.
    Default: 2048, or the longest sample if that is more."""
    update_max_packing_token_size: Neutral[Size | None] = None
    """The budget in the actor's update. Default: `max_packing_token_size`."""
    actor_max_packing_token_size: Neutral[Size | None] = None
    """The budget in the actor's log-prob pass. Default: `max_packing_token_size`."""
    ref_max_packing_token_size: Neutral[Size | None] = None
    """The budget in the reference's pass. Default: `max_packing_token_size`."""
    dynamic_max_batch_size: Neutral[Size | None] = None
    """The most sequences in a micro-batch that has a token budget, or pairs in DPO."""
    update_dynamic_max_batch_size: Neutral[Size | None] = None
    """That limit in the actor's update. Default: `dynamic_max_batch_size`."""
    actor_dynamic_max_batch_size: Neutral[Size | None] = None
    """That limit in the actor's log-prob pass. Default: `dynamic_max_batch_size`."""
    ref_dynamic_max_batch_size: Neutral[Size | None] = None
    """That limit in the reference's pass. Default: `dynamic_max_batch_size`."""
    actor_forward_micro_batch_size: Neutral[Size | None] = None
    """The most sequences in the actor's log-prob pass. Default: its `micro_batch_size`."""
    ref_forward_micro_batch_size: Neutral[Size | None] = None
    """The most sequences in the reference's pass. Default: its `micro_batch_size`."""


class RewardSettings(Section):
    rule_reward: bool = True
    """Score with the verifiers. False needs a reward model, an agent or a teacher.
    Default: `true`, unless there is an environment and no `verifier_function`."""
    verifier_function: Annotated[Names, Field(min_length=1)] = ("final_answer",)
    """The verifiers: built-in names, `file.py:name` or `module:name`."""
    verifier_weight: Floats = ()
    """The reward is the sum of the verifiers' scores with these weights. Default: 1 for each."""
    verifier_failure_score: Float | None = None
    """What a verifier scores when it fails. Default: training leaves the sample out."""
    verifier_parallel: Neutral[Size | None] = None
    """Calls of plain functions at once, each in a process. Default: one for each CPU, up to 8."""
    verifier_concurrency: Neutral[Size | None] = None
    """Calls of each async function at once. Default: `verifier_parallel` if that is set, or else 128."""
    verifier_timeout: Neutral[Positive] = 30.0
    """Seconds for one try on one sample. A call on a group has that for each of its samples."""
    verifier_retries: Neutral[Count] = 0
    """Further tries after an exception, with growing pauses."""
    reward_model_weight: Float = 1.0
    """The weight with which a reward model's score is added."""
    reward_resource: Neutral[Resource] = Resource()
    """The reward model's ranks. Default: as for the reference."""

    @property
    def compares_with_label(self) -> bool:
        return self.rule_reward and not set(LABEL_VERIFIERS).isdisjoint(self.verifier_function)


class RLConfig(AgentSettings, RewardSettings, CommonRLSettings):
    n_samples_per_prompt: Size = 1
    """The responses sampled for each prompt. Estimators that compare a group need 2 or more."""
    max_prompt_length: ByContent[Annotated[Int, Field(ge=2)]] = 512
    """Prompts of this many tokens or more are dropped."""
    mini_batch_size: Size = 0
    """The prompts in one optimizer step. The batch caps it. Default: the whole batch."""
    epochs: Size = 1
    """Passes over each iteration's samples."""
    shuffle_mini_batch: bool = False
    """Reorder the groups for each of those passes."""

    adv_estimator: str = "group_norm"
    """`group_norm`, `rloo`, `dr_grpo` or `file.py:name`. PPO and `gae` need each other.
    Default: `group_norm`, but `gae` for PPO."""
    policy_loss: str = "ppo"
    """`ppo`, `gspo`, `cispo`, `file.py:name` or `module:name`."""
    clip_ratio: NonNegative = 0.2
    """The ratio of probabilities is clipped this far to each side of 1."""
    clip_higher_enable: bool = False
    """Use the next two keys in place of `clip_ratio`."""
    clip_ratio_low: NonNegative = 0.1
    """The ratio's lower bound is 1 minus this."""
    clip_ratio_high: NonNegative = 0.1
    """The ratio's upper bound is 1 plus this."""
    clip_ratio_dual: Annotated[Float, Field(gt=1)] | None = None
    """Above 1. Where the advantage is negative, it bounds the loss of `ppo` and `gspo`."""
    importance_sampling_cap: Positive | None = None
    """Weigh each token by the trainer's probability over the sampler's, up to this.
    Default: off, but 2 with `max_staleness` and no range."""
    importance_sampling_range: Floats = ()
    """A pair on either side of 1, such as `[0.5, 5]`. A token whose weight is outside it gets 0."""
    entropy_coeff: Float = 0.0
    """The weight of the entropy bonus."""
    routing_replay: bool = False
    """The actor trains with the experts that the sampler chose."""

    max_staleness: Count = 0
    """How many versions of the weights a trained token may lag. An iteration makes one version."""
    groups_in_flight: Size | None = None
    """The groups that have started and are not yet trained, from 1 to `max_staleness + 1` batches.
    Default: two batches."""
    rollout_resource: Neutral[Resource] = Resource()
    """Devices for rollout alone, besides the actor's. Default: it takes turns with the actor."""

    init_kl_coef: NonNegative = 0.01
    """The weight of the KL term. At 0, no reference is loaded.
    Default: `0.01`, but 0 for DAPO or with a teacher."""
    kl_penalty: Literal["kl", "abs", "mse", "low_var_kl"] = "low_var_kl"
    """The estimator of the KL from the reference."""
    use_kl_in_reward: bool = False
    """Move the KL term from the loss into each token's reward. PPO has a KL term only this way."""
    kl_ctrl_type: Literal["fixed", "adaptive"] = "fixed"
    """`adaptive` moves the KL term's weight after each iteration."""
    kl_target: Positive = 100.0
    """The KL that `adaptive` aims for."""
    kl_horizon: Size = 1000
    """The samples over which `adaptive` moves the weight by at most a fifth."""

    gamma: Fraction = 1.0
    """PPO: GAE's discount."""
    lam: Fraction = 0.95
    """PPO: GAE's lambda."""
    cliprange_value: NonNegative = 0.5
    """PPO: how far a value may move within an iteration."""
    critic_warmup: Count = 0
    """PPO: the first iterations, which train only the critic."""
    critic_resource: Neutral[Resource] = Resource()
    """The critic's ranks. Default: as for the reference."""

    distill_coef: NonNegative = 1.0
    """The weight of a teacher's term in each token's advantage. At 0 the teacher only measures."""
    teacher_resource: Neutral[Resource] = Resource()
    """The teacher's ranks. Default: as for the reference."""

    overlong_buffer_enable: bool = False
    """Switch DAPO's length penalty on."""
    overlong_buffer: Count = 0
    """The penalty grows over this many tokens below `rollout_max_tokens`."""
    overlong_buffer_penalty_factor: NonNegative = 1.0
    """The penalty's full size."""
    rollout_max_tokens: Size = 0
    """Where the penalty is full. It must be the limit on a response. Default: that limit."""
    filter_groups_enable: bool = False
    """Keep only the prompts whose scores differ, and sample more."""
    filter_groups_metric: str = ""
    """The verifier whose scores must differ. Default: the first."""
    filter_groups_max_batches: Int = 1
    """The most rounds of sampling in an iteration. 0 or less allows one pass over the data."""
    filter_groups_train_batch_size: Size = 0
    """The prompts to keep for an iteration. Default: `global_batch_size`."""
    max_empty_iterations: Neutral[Size] = 3
    """So many iterations in a row with nothing to train on stop the run."""

    eval_samples: Neutral[Size] = 1
    """Above 1, evaluation also samples so many answers to each prompt, for avg@k and pass@k."""
    log_rollouts: Neutral[Count | Literal["all"]] = 8
    """The samples that each iteration saves in `rollouts/`."""

    @property
    def clip_range(self) -> tuple[float, float]:
        if self.clip_higher_enable:
            return self.clip_ratio_low, self.clip_ratio_high
        return self.clip_ratio, self.clip_ratio


ON_POLICY_KEYS = RLConfig.model_fields.keys() - CommonRLSettings.model_fields
