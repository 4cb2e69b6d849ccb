"""An iteration's optimizer steps: the critic's, then the actor's."""

import math
from collections.abc import Container, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean

from mindspeed_rl_port.algorithms.importance import step_metrics
from mindspeed_rl_port.algorithms.kl import next_kl_coef
from mindspeed_rl_port.algorithms.losses import policy_loss, value_loss
from mindspeed_rl_port.algorithms.schedule import learning_rate
from mindspeed_rl_port.algorithms.tokens import Loss
from mindspeed_rl_port.algorithms.weights import weighted
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.config.schema.rl import POLICY_LOSSES
from mindspeed_rl_port.config.schema.role import ROLES
from mindspeed_rl_port.engine.role import Role, with_outputs
from mindspeed_rl_port.errors import RunError
from mindspeed_rl_port.loops.batch import Batch
from mindspeed_rl_port.packing.sample import Sample
from mindspeed_rl_port.run.run import Run
from mindspeed_rl_port.tracking.metrics import Metrics

MOST_LOGPROB_GAP = 1.0  # nats a token, which no rounding explains
FEWEST_TOKENS_CHECKED = 32  # a stale step may have so few current tokens that one outlier makes their mean


def update(run: Run, batch: Batch, iteration: int) -> Metrics:
    rl, state, critic = run.config.rl, run.state, run.roles.get("critic")
    metrics: Metrics = {}
    if critic:
        with run.job.phase("update_critic"):
            loss = partial(value_loss, clip_range=rl.cliprange_value)
            metrics |= _take_steps(critic, loss, batch, run.config, iteration)
    if not critic or iteration > rl.critic_warmup:
        metrics |= _update_actor(run, batch, iteration)
    if (kl := metrics.get("actor/kl_loss", batch.kl)) is not None:  # measured in the loss, or in the rewards
        metrics |= {"actor/kl_loss": kl, "actor/kl_coef": state.kl_coef}
        if math.isfinite(kl):
            state.kl_coef = next_kl_coef(state.kl_coef, kl, len(batch.samples), rl)
    return metrics


def _update_actor(run: Run, batch: Batch, iteration: int) -> Metrics:
    rl, actor = run.config.rl, run.roles["actor"]
    kl_coef = 0.0 if rl.use_kl_in_reward else run.state.kl_coef
    skipped = _without_gradient(batch, run.config, kl_coef)
    # With a single step, the update's own forward pass is the old policy's.
    if len(batch.steps) > 1 and "old_log_prob" not in batch.samples[0].targets:
        with run.job.phase(ROLES["actor"].phase):
            batch = replace(batch, samples=with_outputs(batch.samples, "old_log_prob", actor, skipped))
    with run.job.phase("update"):
        loss = partial(policy_loss, rl=rl, kl_coef=kl_coef)
        metrics = _take_steps(actor, loss, batch, run.config, iteration, skipped)
    return metrics | {"train/skipped_samples": len(skipped)}


def _without_gradient(batch: Batch, config: Config, kl_coef: float) -> set[int]:
    """The samples with no advantage, if the loss is a multiple of it. They need no pass."""
    other_terms = kl_coef or config.rl.entropy_coeff or config.actor.moe_aux_loss_coeff
    if other_terms or config.rl.policy_loss not in POLICY_LOSSES:
        return set()
    idle = {index for index, sample in enumerate(batch.samples) if not sample.targets["advantage"].any()}
    for step in batch.steps:
        if idle.issuperset(step):  # one group still runs, for the metrics and the sampler's check
            idle -= set(next(group for group in batch.groups if step[0] in group))
    return idle


def _take_steps(
    role: Role, loss: Loss, batch: Batch, config: Config, iteration: int, skipped: Container[int] = ()
) -> Metrics:
    """The metrics are means over the steps that have them. Token counts add up, and are the actor's."""
    rl = config.rl
    fixed_length = config.max_response_tokens if rl.adv_estimator == "dr_grpo" else 0
    steps = []
    for number, indices in enumerate(batch.steps):
        left_out = {place for place, index in enumerate(indices) if index in skipped}
        samples = weighted([batch.samples[i] for i in indices], rl.token_level_loss, fixed_length, left_out)
        current, tokens = _count_tokens(samples)
        terms = step_metrics(role.backward(samples, loss), current / tokens)
        if current >= min(tokens, FEWEST_TOKENS_CHECKED):
            _check_sampler(terms.get("rollout/logprob_gap", 0.0), config)
        done = iteration - 1 + number / len(batch.steps)
        steps.append(terms | role.step(learning_rate(role.settings.optimizer, done, config.run.train_iters)))
    names = dict.fromkeys(name for step in steps for name in step if not name.startswith("tokens/"))
    means = {name: fmean(step[name] for step in steps if name in step) for name in names}
    counts = {name: sum(step[name] for step in steps) for name in steps[0] if name.startswith("tokens/")}
    return means | counts if role.name == "actor" else means


def _count_tokens(samples: Sequence[Sample]) -> tuple[int, int]:
    """The scored tokens that the current weights drew, and all of them."""
    tokens = sum(sample.num_scored for sample in samples)
    stale = sum(int(sample.targets["is_stale"].sum()) for sample in samples if "is_stale" in sample.targets)
    return tokens - stale, tokens


def _check_sampler(gap: float, config: Config) -> None:
    if gap > MOST_LOGPROB_GAP:
        dropout = "Set hidden_dropout=0. " if config.actor.hidden_dropout else ""
        raise RunError(
            f"The sampler ({config.generate.backend}) and the trainer are not running the same "
            f"model: their log-probs differ by {gap:.3g} a token on average, and at most "
            f"{MOST_LOGPROB_GAP:g} is accepted. That update was not taken. {dropout}Run `msrl verify`. "
            "If it passes, the rollout engine has wrong weights or kernels: try another build of it, "
            "or another generate_config.backend."
        )
