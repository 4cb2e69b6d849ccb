"""Rules about distillation."""

from collections.abc import Iterator

from mindspeed_rl_port.config.rules.base import Violation, Violations, rules_in
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.config.schema.rl import ADVANTAGE_ESTIMATORS


def teacher_weights(config: Config) -> Violations:
    if "teacher" in config.roles and not config.roles["teacher"].load:
        fix = "set teacher_config.load to a model with the actor's tokenizer, or remove teacher_config"
        yield Violation([{"teacher_config.load": None}], "The teacher has no weights", fix)


def kl_needs_a_baseline(config: Config) -> Violations:
    rl = config.rl
    is_alone = rl.n_samples_per_prompt == 1 and rl.adv_estimator in set(ADVANTAGE_ESTIMATORS) - {"gae"}
    if config.trains and config.distills and is_alone and "ref" in config.roles and rl.use_kl_in_reward:
        problem = "With one sample a prompt no reward trains the actor, and so neither would a KL term in it"
        fix = "set rl_config.use_kl_in_reward=false, which puts that term in the loss"
        yield Violation(["use_kl_in_reward", "n_samples_per_prompt"], problem, fix)


def teacher_warnings(config: Config) -> Iterator[str]:
    rl = config.rl
    if not config.distills:
        return
    if rl.filter_groups_enable:
        yield "A group with equal rewards still learns from the teacher, so no group is filtered out."
    if rl.n_samples_per_prompt == 1 and config.has_scorer and config.algorithm != "ppo":
        yield (
            "With one sample a prompt, only the teacher trains the actor, and rewards are only logged. "
            "To train on them too, raise rl_config.n_samples_per_prompt."
        )


TEACHER_RULES = rules_in(globals(), Config)
