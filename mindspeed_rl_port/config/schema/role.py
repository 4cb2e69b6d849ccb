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
    """The most sequences in a micro-batch, or pairs in DPO. Default: a token budget applies."""
    tensor_model_parallel_size: Size = 1
    """TP. It must divide the heads, the KV heads and the FFN sizes, and works with any vocabulary."""
    sequence_parallel: bool = False
    """Also split the tokens over the TP ranks. Experts and latent attention need it. Ignored at TP 1."""
    pipeline_model_parallel_size: Size = 1
    """PP, the number of stages. Layers are spread over them as evenly as possible."""
    num_layer_list: Counts | None = None
    """The layers on each stage, as in `16,17,16,15`."""
    noop_layers: Counts = ()
    """Empty places among the layers, counted from 0. `num_layers` and the sizes of stages count them."""
    num_layers_per_virtual_pipeline_stage: Size | None = None
    """The layers in a chunk of an interleaved pipeline. It needs PP 2 or more, and no `num_layer_list`."""
    context_parallel_size: Size = 1
    """CP. Any size works, with any number of heads."""
    context_parallel_algo: ContextAlgorithm = "ulysses_cp_algo"
    """Ulysses, a ring (`megatron_cp_algo`), or a ring across sets of Ulysses ranks."""
    ulysses_degree_in_cp: Size | None = None
    """The Ulysses part of hybrid CP. It must divide CP."""
    attention_mask_type: Literal["causal", "general"] = "causal"
    """Both values give causal attention."""
    expert_model_parallel_size: Size = 1
    """EP. It must divide the experts, and the ranks must be a multiple of TP x EP x PP."""
    moe_tp_extend_ep: bool = False
    """Keep each expert whole, and spread them over TP x EP ranks."""

    recompute_granularity: Literal["full", "selective"] | None = None
    """Compute whole layers again in the backward pass, or only core attention."""
    recompute_method: Literal["block", "uniform"] | None = None
    """For `full`: a chunk's first `recompute_num_layers` layers, or all in groups of that many."""
    recompute_num_layers: Size | None = None
    """The number of layers that `recompute_method` speaks of."""
    recompute_activation_function: bool = False
    """Compute each MLP again in the backward pass."""
    swap_attention: bool = False
    """Keep what attention saves for its backward pass in host memory."""

    reset_attention_mask: bool | None = None
    """Implied by `rl_config.use_remove_padding`. Setting it against that is an error."""
    reset_position_ids: bool | None = None
    """The older name of `reset_attention_mask`."""
    no_pad_to_seq_lengths: bool | None = None
    """Implied by `rl_config.use_remove_padding`. Setting it against that is an error."""
    variable_seq_lengths: bool | None = None
    """The older name of `no_pad_to_seq_lengths`."""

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
    """AdamW's learning rate, after the warm-up."""
    min_lr: NonNegative = 0.0
    """The rate at which the decay ends."""
    lr_decay_style: Literal["constant", "linear", "cosine", "inverse-square-root"] = "linear"
    """How the rate falls over `train_iters`."""
    lr_warmup_fraction: BelowOne = 0.0
    """The share of `train_iters` over which the rate rises."""
    weight_decay: NonNegative = 0.01
    """AdamW's weight decay."""
    clip_grad: NonNegative = 1.0
    """The largest norm of the whole gradient."""
    adam_beta1: BelowOne = 0.9
    """The decay of Adam's first moment."""
    adam_beta2: BelowOne = 0.999
    """The decay of Adam's second moment."""
    adam_eps: Positive = 1e-8
    """Adam's epsilon."""

    use_distributed_optimizer: Neutral[bool] = False
    """Shard Adam's state and the fp32 master weights over DP x CP."""
    overlap_grad_reduce: Neutral[bool] = False
    """Sum gradients over the replicas during the backward pass."""
    overlap_param_gather: Neutral[bool] = False
    """Gather the updated weights during the forward pass. It needs the two keys above."""
    ddp_bucket_size: Neutral[Size | None] = None
    """The parameters in one bucket of gradients."""
    swap_optimizer: Neutral[bool] = False
    """Keep the master weights and Adam's moments in host memory between steps."""


class KernelConfig(Section):
    transformer_impl: Literal["auto", "local", "transformer_engine"] = "auto"
    """`auto` takes Transformer Engine on NVIDIA if it is installed. `local` is plain torch."""
    use_fused_rmsnorm: bool = False
    """Use Ascend's own operator for RMSNorm."""
    use_fused_swiglu: bool = False
    """Use Ascend's own operator for SwiGLU."""
    use_fused_rotary_pos_emb: bool = False
    """Use Ascend's own operator for RoPE."""
    moe_grouped_gemm: bool = False
    """Run a rank's experts in one product, on an accelerator."""
    fused_kernels: bool | None = None
    """Use the fused forms that need no vendor's library. Default: the device decides."""


class LoraConfig(Section):
    """A role that is not trained, or that names no target, has these defaults whatever its file says."""

    lora_target_modules: NameSet = ()
    """The layers that get an adapter, or `all-linear`. The rest is frozen.
    Default: all weights are trained."""
    lora_r: Size = 8
    """The adapters' rank."""
    lora_alpha: Positive = 16.0
    """An adapter's product is scaled by `lora_alpha / lora_r`."""

    @property
    def scale(self) -> float:
        """An adapter adds scale * B A to its layer's weight."""
        return self.lora_alpha / self.lora_r


class RoleConfig(Section):
    """One model of the run. In a file, the keys of its parts stand side by side in one section."""

    load: ByContent[str] = ""
    """A Hugging Face folder or hub id, a run folder or checkpoint, a LoRA adapter, or a per-rank Megatron
    checkpoint.
    Default: `tokenizer_name_or_path`."""
    tokenizer_name_or_path: ByContent[str] = ""
    """The tokenizer's folder or hub id. Default: `load`."""
    lora_base_model: ByContent[str] = ""
    """The base of an adapter in `load`. Default: the one that the adapter names."""
    bf16: bool = True
    """False trains in fp32."""
    init_method_std: Neutral[Positive] = 0.02  # a checkpoint holds the weights that were drawn
    """The spread of weights that are drawn and not loaded."""
    hidden_dropout: IfTrained[BelowOne] = 0.0
    """Above 0, the result depends on the layout, and prompts are not shared."""
    moe_aux_loss_coeff: IfTrained[NonNegative] = 0.0
    """The weight of the experts' balance loss. Above 0, it has the same drawbacks as dropout."""
    moe_router_load_balancing_type: IfTrained[str] = "aux_loss"
    """`aux_loss` takes the balance loss over each micro-batch, and `seq_aux_loss` over each sequence."""
    seq_aux: IfTrained[bool] = False
    """Take the balance loss over each sequence."""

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
