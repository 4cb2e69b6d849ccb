"""Every key that a section accepts: a schema field, a hint with no effect, or a feature that we refuse.

Nested keys are dotted here (`sampling_config.top_k`). To honour a key, move it from a table to the schema.
"""

from typing import Any, NamedTuple

from mindspeed_rl_port.config.mindspeed.partial_rollout import SPLITS
from mindspeed_rl_port.config.schema.data import DataConfig
from mindspeed_rl_port.config.schema.generation import GenerateConfig
from mindspeed_rl_port.config.schema.profiling import ProfilerConfig
from mindspeed_rl_port.config.schema.rl import RLConfig
from mindspeed_rl_port.config.schema.role import ROLE_SECTIONS, SHARED, RoleConfig
from mindspeed_rl_port.config.schema.run import RunConfig
from mindspeed_rl_port.config.schema.section import Section
from mindspeed_rl_port.errors import show

SECTIONS = (SHARED, *ROLE_SECTIONS, "rl_config", "generate_config", "profiler_config", "msprobe_config")

# Kernel choices, transport settings and keys that MindSpeed-RL never reads either.
HARDWARE_HINTS = {
    SHARED: """
        algorithm attention_softmax_in_fp32 coc_fused_kernel coc_mode coc_parallel_num distributed_backend
        enable_high_availability gemm_gradient_accumulation_fusion initial_loss_scale lora_fusion
        moe_alltoall_overlap_comm moe_permutation_async_comm moe_token_dispatcher_type no_bias_dropout_fusion
        no_gradient_accumulation_fusion no_masked_softmax_fusion no_shared_storage pad_to_multiple_of
        reuse_fp32_param shape_order tokenizer_not_use_fast use_ascend_coc use_cp_send_recv_overlap
        use_flash_attn use_fused_moe_token_permute_and_unpermute use_fused_ring_attention_update use_kv_cache
        use_mcore_models""",
    "rl_config": """
        actor_image_embeds_dispatch_size actor_logprob_dispatch_size actor_rollout_dispatch_size
        actor_update_dispatch_size adv_dispatch_size advantage_whiten blocking critic_update_dispatch_size
        critic_value_dispatch_size data_strategy dynamic_sampling_dispatch_size
        kl_dispatch_size num_cpus_for_local_task num_cpus_for_placement_group num_samples_per_step
        ref_dispatch_size reward_dispatch_size tp_split_expert transfer_queue_data_shard_num
        transfer_queue_data_shard_port_base zmq_communication""",
    "generate_config": """
        ascend_scheduler_config_enabled data_parallel_size num_scheduler_steps sampling_config.detokenize
        sampling_config.logprobs tokenizer_name_or_path torchair_graph""",
}
# Settings of a refused feature. While it is off they do nothing, in MindSpeed-RL too.
FEATURE_SETTINGS = {
    "rl_config": "vit_forward_micro_batch_size vit_resource.num_npus",
    "generate_config": "limit_mm_image_per_prompt limit_mm_video_per_prompt",
    "msprobe_config": """
        actor_infer_dump actor_train_dump configurations_dump critic_train_dump dump_path key_data_dump
        reference_dump step_end step_start token_range_end token_range_start""",
}
# Choices that are made one way here. docs/migration.md says how, key by key.
SETTLED = {
    SHARED: """
        accumulate_allreduce_grads_in_fp32 dataloader_type do_sample full_shuffle_instruction_dataset
        is_instruction_dataset is_pairwise_dataset load_checkpoint_loosely log_interval log_throughput
        lora_ckpt_filter make_vocab_size_divisible_by no_check_for_nan_in_loss_and_grad no_load_rng
        no_save_rng num_workers tokenizer_padding_side use_tp_pp_dp_mapping""",
    "rl_config": """
        async_engine guarantee_order log_max_throughput require_max_age_all_finished use_dp_batch_balance""",
}


class Refusal(NamedTuple):
    feature: str
    allowed: tuple[Any, ...] = (False,)  # besides leaving the key out

    def message(self, place: str, value: Any) -> str:
        other = f", or set it to {' or '.join(map(show, self.allowed))}" if self.allowed else ""
        return f"{place}={show(value)}: {self.feature} is not supported. Remove the key{other}."


REFUSALS = {
    SHARED: {
        "ai_framework": Refusal("a framework other than PyTorch", ()),
        "attention_dropout": Refusal("attention dropout", (0,)),
        "mm_model": Refusal("multimodal training", ()),
        "optimizer": Refusal("an optimizer other than AdamW", ("adam", "adamw")),
        "tokenizer_type": Refusal("this kind of tokenizer", ("PretrainedFromHF", "HuggingFaceTokenizer")),
        "vocab_extra_ids": Refusal("adding tokens to the vocabulary", (0,)),
    },
    "rl_config": {
        "colocate_actor_and_vit": Refusal("multimodal training"),
        "is_multimodal": Refusal("multimodal training"),
        "reuse_image_embeds": Refusal("multimodal training"),
    },
    "msprobe_config": {"msprobe": Refusal("msprobe")},
}


class RoleSection(Section):
    """What megatron_training, a role's section or a model block may hold."""

    run: RunConfig = RunConfig()
    data: DataConfig = DataConfig()
    role: RoleConfig = RoleConfig()


_ROLE_FIELDS = {key.path[-1]: key.path for key in RoleSection().walk() if key.path[-1] != "num_ranks"}
FIELDS = {  # each honoured key, and the path to its field. Five have none, and are read while resolving
    SHARED: _ROLE_FIELDS | dict.fromkeys(("model", "stage", "pretrained_checkpoint", "skip_train"), ()),
    "rl_config": {key.place: key.path for key in RLConfig().walk()} | {SPLITS: ()},
    "generate_config": {key.place: key.path for key in GenerateConfig().walk()},
    "profiler_config": {key.place: key.path for key in ProfilerConfig().walk()},
    "msprobe_config": {},
}
_IDLE = (HARDWARE_HINTS, FEATURE_SETTINGS, SETTLED)
HINTS = {space: {key for table in _IDLE for key in table.get(space, "").split()} for space in FIELDS}
KNOWN = {space: {*FIELDS[space], *HINTS[space], *REFUSALS.get(space, ())} for space in FIELDS}
# A file with one of these was written for MindSpeed-RL, since nobody needs them here.
THEIRS_ALONE = {key for space in KNOWN for key in KNOWN[space]}.difference(*FIELDS.values(), ["optimizer"])
THEIRS_ALONE |= {
    SPLITS,
    "no_pad_to_seq_lengths",
    "reset_attention_mask",
    "reset_position_ids",
    "variable_seq_lengths",
}


def key_space(section: str) -> str:
    """The role sections and the model blocks take the keys of the shared section."""
    return section if section in KNOWN else SHARED


def canonical(key: str) -> str:
    """Hyphens equal underscores, and num_gpus equals num_npus."""
    return ".".join("num_npus" if part == "num_gpus" else part for part in key.replace("-", "_").split("."))
