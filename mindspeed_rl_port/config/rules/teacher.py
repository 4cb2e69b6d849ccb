"""Rules about distillation."""

from collections.abc import Iterator

from mindspeed_rl_port.config.rules.base import Violation, Violations, rules_in
from mindspeed_rl_port.config.schema.config import Config


def teacher_weights(config: Config) -> Violations:
    if "teacher" in config.roles and not config.roles["teacher"].load:
        fix = "set teacher_config.load to a model with the actor's tokenizer, or remove teacher_config"
        yield Violation([{"teacher_config.load": None}], "The teacher has no weights", fix)


def kl_needs_a_baseline(config: Config) -> Violations:
    rewards_pay_for_kl = "ref" in config.roles and config.rl.use_kl_in_reward
    if config.trains and config.distills and rewards_pay_for_kl and not config.has_baseline:
        problem = "With one sample a prompt no reward trains the actor, and so neither would a KL term in it"
        fix = "set rl_config.use_kl_in_reward=false, which puts that term in the loss"
        yield Violation(["use_kl_in_reward", "n_samples_per_prompt"], problem, fix)


def teacher_warnings(config: Config) -> Iterator[str]:
    rl = config.rl
    if not config.distills:
        return
    if rl.filter_groups_enable:
        yield "A group with equal rewards still learns from the teacher, so no group is filtered out."
    if not config.has_baseline and (config.has_scorer or rl.agent or rl.environment):
        yield (
            "With one sample a prompt, only the teacher trains the actor, and rewards are only logged. "
            "To train on them too, raise rl_config.n_samples_per_prompt."
        )
    if rl.overlong_buffer_enable and config.has_baseline and not config.has_scorer:
        yield (
            "The length penalty is a reward too, so it trains the actor towards short answers. "
            "To leave it out, set rl_config.overlong_buffer_enable=false."
        )


TEACHER_RULES = rules_in(globals(), Config)
