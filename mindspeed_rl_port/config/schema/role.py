"""The roles that a run may have, and the keys of each: its weights, layout, optimizer and kernels."""

from typing import Any, Literal, NamedTuple, Self

from mindspeed_rl_port.config.schema.block import ModelBlock
from mindspeed_rl_port.config.schema.section import ByContent, IfTrained, Neutral, Section, nest
from mindspeed_rl_port.config.schema.values import BelowOne, Counts, NameSet, NonNegative, Positive, Size


class RoleSpec(NamedTuple):
    head: Literal["language", "value"]
    trained: bool
    section: str
    resource: str  # the key of rl_config that gives its devices
    target: str | None  # the name under which a loss gets its output for each token
    phase: str  # its forward pass, in timing/* metrics


ROLES = {
    "actor": RoleSpec("language", True, "actor_config", "actor_resource", "old_log_prob", "old_log_p"),
    "ref": RoleSpec("language", False, "ref_config", "reference_resource", "ref_log_prob", "reference_model"),
    "critic": RoleSpec("value", True, "critic_config", "critic_resource", "old_value", "critic_model"),
    "reward": RoleSpec("value", False, "reward_config", "reward_resource", None, "reward_model"),
    "teacher": RoleSpec("language", False, "teacher_config", "teacher_resource", None, "teacher_model"),
}
SHARED = "megatron_training"  # the section that each of these inherits from
ROLE_SECTIONS = tuple(role.section for role in ROLES.values())
LAYOUT_DEPENDENT_TERMS = ("hidden_dropout", "moe_aux_loss_coeff")  # above 0, these also forbid shared prompts
ContextAlgorithm = Literal["ulysses_cp_algo", "megatron_cp_algo", "hybrid_cp_algo"]


class LayoutConfig(Section):
    """How a role's work is split over ranks and micro-batches, and what it keeps for the backward pass."""

    num_ranks: Size = 1  # not a key: it comes from rl_config's *_resource
    micro_batch_size: Size | None = None
    tensor_model_parallel_size: Size = 1
    sequence_parallel: bool = False  # always false at TP 1
    pipeline_model_parallel_size: Size = 1
    num_layer_list: Counts | None = None
    noop_layers: Counts = ()
    num_layers_per_virtual_pipeline_stage: Size | None = None
    context_parallel_size: Size = 1
    context_parallel_algo: ContextAlgorithm = "ulysses_cp_algo"
    ulysses_degree_in_cp: Size | None = None
    attention_mask_type: Literal["causal", "general"] = "causal"
    expert_model_parallel_size: Size = 1
    moe_tp_extend_ep: bool = False

    recompute_granularity: Literal["full", "selective"] | None = None
    recompute_method: Literal["block", "uniform"] | None = None
    recompute_num_layers: Size | None = None
    recompute_activation_function: bool = False
    swap_attention: bool = False

    # Implied by use_remove_padding, each with its older spelling. Only the rules read them.
    reset_attention_mask: bool | None = None
    reset_position_ids: bool | None = None
    no_pad_to_seq_lengths: bool | None = None
    variable_seq_lengths: bool | None = None

    @property
    def ranks_per_replica(self) -> int:
        tp_pp = self.tensor_model_parallel_size * self.pipeline_model_parallel_size
        return tp_pp * self.context_parallel_size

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


class OptimizerConfig(Section):
    lr: NonNegative = 1e-6
    min_lr: NonNegative = 0.0
    lr_decay_style: Literal["constant", "linear", "cosine", "inverse-square-root"] = "linear"
    lr_warmup_fraction: BelowOne = 0.0
    weight_decay: NonNegative = 0.01
    clip_grad: NonNegative = 1.0
    adam_beta1: BelowOne = 0.9
    adam_beta2: BelowOne = 0.999
    adam_eps: Positive = 1e-8

    use_distributed_optimizer: Neutral[bool] = False
    overlap_grad_reduce: Neutral[bool] = False
    overlap_param_gather: Neutral[bool] = False
    ddp_bucket_size: Neutral[Size | None] = None
    swap_optimizer: Neutral[bool] = False


class KernelConfig(Section):
    transformer_impl: Literal["auto", "local", "transformer_engine"] = "auto"
    use_fused_rmsnorm: bool = False
    use_fused_swiglu: bool = False
    use_fused_rotary_pos_emb: bool = False
    moe_grouped_gemm: bool = False
    fused_kernels: bool | None = None  # those that need no vendor's library. Unset: the device decides


class LoraConfig(Section):
    """A role that is not trained, or that names no target, has these defaults whatever its file says."""

    lora_target_modules: NameSet = ()
    lora_r: Size = 8
    lora_alpha: Positive = 16.0

    @property
    def scale(self) -> float:
        """An adapter adds scale * B A to its layer's weight."""
        return self.lora_alpha / self.lora_r


class RoleConfig(Section):
    """One model of the run. In a file, the keys of its parts stand side by side in one section."""

    load: ByContent[str] = ""  # unset: tokenizer_name_or_path
    tokenizer_name_or_path: ByContent[str] = ""  # unset: load
    lora_base_model: ByContent[str] = ""  # of an adapter in `load`. Unset: the one that the adapter names
    bf16: bool = True
    init_method_std: Neutral[Positive] = 0.02  # a checkpoint holds the weights that were drawn
    hidden_dropout: IfTrained[BelowOne] = 0.0
    moe_aux_loss_coeff: IfTrained[NonNegative] = 0.0
    moe_router_load_balancing_type: IfTrained[str] = "aux_loss"
    seq_aux: IfTrained[bool] = False

    block: ByContent[ModelBlock] = ModelBlock()
    layout: Neutral[LayoutConfig] = LayoutConfig()
    optimizer: IfTrained[OptimizerConfig] = OptimizerConfig()
    kernels: Neutral[KernelConfig] = KernelConfig()
    lora: IfTrained[LoraConfig] = LoraConfig()

    @property
    def has_adapters(self) -> bool:
        return bool(self.lora.lora_target_modules)

    def value_of(self, key: str) -> Any:
        """By the key's name in a file."""
        return getattr(getattr(self, PART_OF[key]) if key in PART_OF else self, key)

    def with_keys(self, **keys: Any) -> Self:
        """A copy with other values, by the keys' names in a file."""
        paths = [(PART_OF[key], key) if key in PART_OF else (key,) for key in keys]
        return self.replace(**nest(dict(zip(paths, keys.values(), strict=True))))


PART_OF = {key.path[-1]: key.path[0] for key in RoleConfig().walk() if len(key.path) > 1}
