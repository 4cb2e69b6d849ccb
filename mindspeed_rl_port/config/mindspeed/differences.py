"""Where this config's results differ from those that MindSpeed-RL gives for the same file."""

from collections.abc import Iterator
from typing import NamedTuple

from mindspeed_rl_port.config.mindspeed.keys import THEIRS_ALONE
from mindspeed_rl_port.config.mindspeed.model_blocks import has_block
from mindspeed_rl_port.config.mindspeed.partial_rollout import SPLITS, is_on
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.config.schema.rl import MATHRULER_VERIFIERS

_ANY_PROMPT = 1_000_000


class Difference(NamedTuple):
    text: str
    override: str | None = None  # restores MindSpeed-RL's behaviour


def differences(config: Config) -> list[Difference]:
    """Empty for SFT, which MindSpeed-RL lacks, and for a file that shows no sign of coming from there."""
    if config.algorithm == "sft" or THEIRS_ALONE.isdisjoint(config.stated):
        return []
    on_policy = (_defaults, _losses, _ignored_keys, _tools, _partial_rollout)
    own = on_policy if config.on_policy else (_preference_loss,)
    return [difference for topic in (*own, _model, _lora, _run) for difference in topic(config)]


def _unset(config: Config, key: str, ours: str, theirs: str) -> Iterator[Difference]:
    """A key that means `ours` here when it is left out, and whose default there is `theirs`."""
    if key.partition(".")[2] not in config.stated:
        name = key.rpartition(".")[2]
        yield Difference(f"{name} is unset: {ours} here, {theirs} there.", f"{key}={theirs}")


def _defaults(config: Config) -> Iterator[Difference]:
    yield from _unset(config, "generate_config.sampling_config.temperature", "1", "0.2")
    yield from _unset(config, "generate_config.sampling_config.top_k", "off", "50")
    if config.max_sample_tokens > 2048:
        yield from _unset(config, "generate_config.max_model_len", "no cap", "2048")
    if config.rl.mini_batch_size > 1:
        yield from _unset(config, "rl_config.mini_batch_size", "the whole batch", "1")
    if config.rl.rule_reward:
        yield from _unset(config, "rl_config.verifier_function", "final_answer", "[base_acc]")


def _losses(config: Config) -> Iterator[Difference]:
    rl, optimizer = config.rl, config.actor.optimizer
    one_by_one = config.batch_limits("update") == (None, 1)
    if rl.token_level_loss:
        yield Difference(
            "The loss is a mean over all tokens of a mini-batch. There each micro-batch has its own mean"
            + (", which for one sample is a mean by sequence." if one_by_one else ", so the split matters."),
            "rl_config.token_level_loss=false" if one_by_one else None,
        )
    elif config.algorithm != "dapo" and not one_by_one:
        yield Difference("The loss is a mean by sequence. There only DAPO reads token_level_loss.")
    if rl.shuffle_mini_batch:
        yield Difference("Shuffling keeps old and reference log-probs with their samples. There it does not.")
    if "critic" in config.roles:
        yield Difference("Advantages are whitened over the whole batch, not over each dispatch.")
        yield Difference("The value head has no bias.")
    if "reward" in config.roles:
        yield Difference("A reward model's score is not divided by the sampling temperature.")
    if any(role.layout.context_parallel_size > 1 for role in config.roles.values()):
        yield Difference("Entropy and values are gathered over context parallelism. There they are not.")
    if rl.rule_reward and (names := set(MATHRULER_VERIFIERS) & set(rl.verifier_function)):
        yield Difference(f"{', '.join(sorted(names))}: math-verify compares the answers, not mathruler.")
    moving_rate = optimizer.lr_decay_style != "constant" or optimizer.lr_warmup_fraction
    if moving_rate and (rl.epochs > 1 or rl.filter_groups_enable):
        yield Difference("The learning rate follows iterations. There epochs and filtering shift it.")


def _ignored_keys(config: Config) -> Iterator[Difference]:
    rl, algorithm = config.rl, config.algorithm
    ignored = {  # by the override that switches each off
        "init_kl_coef=0": algorithm == "dapo" and rl.init_kl_coef,
        "kl_ctrl_type=fixed": "ref" in config.roles and rl.kl_ctrl_type == "adaptive",
        "use_kl_in_reward=false": algorithm == "grpo" and "ref" in config.roles and rl.use_kl_in_reward,
        "clip_higher_enable=false": algorithm != "dapo" and rl.clip_higher_enable,
        "filter_groups_enable=false": algorithm != "dapo" and rl.filter_groups_enable,
        f"{SPLITS}=1": algorithm == "ppo" and rl.max_staleness and SPLITS in config.stated,
    }
    for override, applies in ignored.items():
        if applies:
            text = f"{override.partition('=')[0]} takes effect. There {algorithm.upper()} ignores it."
            yield Difference(text, f"rl_config.{override}")
    if algorithm == "ppo" and rl.max_prompt_length < _ANY_PROMPT:
        keep_all = f"rl_config.max_prompt_length={_ANY_PROMPT}" if config.data.seq_length else None
        yield Difference("Prompts of max_prompt_length or more are dropped. There PPO keeps them.", keep_all)
    if algorithm == "grpo" and config.stated.get("log_max_throughput", True):
        yield Difference("Tokens/s count the real lengths. There log_max_throughput counts the longest.")


def _tools(config: Config) -> Iterator[Difference]:
    if not config.rl.tool_config_path:
        return
    if config.algorithm != "dapo":
        yield Difference(f"Tools' results carry no loss. There {config.algorithm.upper()} trains on them.")
    yield Difference("A malformed call or a tool's error is answered. There the episode ends.")
    yield Difference("An outage of a tool's service fails the episode. There it is trained on as a result.")
    yield Difference("A results turn follows the chat template. There a line end before it is missing.")
    yield Difference("Verifiers read the last reply. There they read every turn, with the tools' results.")
    total = config.max_response_tokens
    if config.generate.sampling_config.max_tokens < total:
        text = "max_tokens bounds each turn. There only max_total_response_length does."
        yield Difference(text, f"generate_config.sampling_config.max_tokens={total}")


def _partial_rollout(config: Config) -> Iterator[Difference]:
    if not config.rl.max_staleness or config.algorithm == "ppo":
        return
    yield Difference("The loss is corrected for tokens that older weights sampled. There it is not.")
    yield Difference("max_tokens bounds a response that is paused. There each part has a budget of its own.")
    yield Difference("Checkpoints hold the groups in flight. There a restart loses them.")
    bound = "An update waits for any group that would become too stale."
    if not is_on(config.stated, "async_engine", default=False):
        yield Difference(f"{bound} There, without async_engine, responses grow in chunks and have no bound.")
    elif not is_on(config.stated, "require_max_age_all_finished", default=True):
        yield Difference(f"{bound} There require_max_age_all_finished=false lifts the bound.")


def _lora(config: Config) -> Iterator[Difference]:
    actor, layout = config.actor, config.actor.layout
    if not actor.has_adapters:
        return
    yield Difference("Checkpoints hold adapters only, and resume. There such a save cannot be loaded.")
    if config.on_policy:
        yield Difference("The sampler applies adapters unmerged. There merging rounds small updates away.")
    if (
        config.on_policy
        and max(layout.expert_model_parallel_size, config.generate.infer_expert_parallel_size) > 1
    ):
        yield Difference("The sampler gets the experts' adapters. There EP above 1 leaves them out.")
    if config.reference_is_actor and layout.num_layers_per_virtual_pipeline_stage:
        yield Difference("The reference has every adapter off. There only the first virtual chunk's are.")


def _preference_loss(config: Config) -> Iterator[Difference]:
    if config.rl.beta != 0.1:
        yield Difference("beta takes effect. There it is always 0.1.", "rl_config.beta=0.1")


def _model(config: Config) -> Iterator[Difference]:
    block = config.actor.block
    yield from _unset(config, "megatron_training.hidden_dropout", "0", "0.1")
    if "attention_dropout" not in config.stated:
        yield Difference("attention_dropout is unset: 0 here, 0.1 there.")
    if block.num_experts:
        yield from _unset(config, "megatron_training.moe_aux_loss_coeff", "0", "0.001")
    if block.moe_router_enable_expert_bias:
        yield Difference("The router's selection bias stays fixed. There it moves with each step.")
    if has_block(config.actor) and block.norm_epsilon is None:
        text = "norm_epsilon is unset: the model's config.json gives it. There training takes 1e-5."
        yield Difference(text)


def _run(config: Config) -> Iterator[Difference]:
    if not config.data.no_shuffle:
        yield Difference("Each epoch is shuffled on its own, so the rows come in another order.")
    if not config.run.finetune:
        text = "finetune=false: a per-rank checkpoint gives its weights, not its optimizer or iteration."
        yield Difference(text)
    if "ref" in config.roles and not config.reference_is_actor and config.actor.load == config.run.save:
        text = "On resuming, the reference keeps the first weights. There it takes the trained ones."
        yield Difference(text)
