"""Episodes of several turns, against transformers running each turn alone."""

from functools import partial

import numpy as np
import pytest
import torch

from mindspeed_rl_port.agents.episode import Episode, as_samples
from mindspeed_rl_port.agents.scorer import model_rewards
from mindspeed_rl_port.algorithms.losses import policy_loss, value_loss
from mindspeed_rl_port.algorithms.weights import weighted
from mindspeed_rl_port.cluster.launch import ForkedCluster
from mindspeed_rl_port.config.schema.rl import RLConfig
from mindspeed_rl_port.engine.role import start_roles
from mindspeed_rl_port.errors import RunError
from mindspeed_rl_port.rollout.turns import Turn
from mindspeed_rl_port.weights.opening import describe, open_source
from tests.oracles.plain_algorithms import (
    assert_same_gradients,
    classifier,
    distribution,
    language_model,
    values,
)
from tests.support.episodes import draw_episodes
from tests.support.tiny import TIMEOUT_S, VOCAB, Probe, layout, make_config, model_folder, running_actor


def episode_of(group, turns):
    logged = (Turn(context, ids, np.float32(-ids / 50), np.zeros_like(ids), "stop") for context, ids in turns)
    return Episode(group, None, tuple(logged), "")


EPISODES = [episode_of(*drawn) for drawn in draw_episodes(np.random.default_rng(1), VOCAB, 3, group_size=3)]
ADVANTAGES = np.linspace(-1, 2, len(EPISODES))


def turn_by_turn(function):
    return [torch.cat([function(t.context.tolist(), t.ids.tolist()) for t in e.turns]) for e in EPISODES]


def assert_gradients(role, model):
    assert_same_gradients({"gradients": role.group.call_all("gradients", role.name)[0]}, model)


def check_actor(actor, model):
    """GSPO's ratio and the mean over sequences both take a whole episode."""
    plain = turn_by_turn(lambda context, ids: distribution(model, context, ids, temperature=0.7)[0])
    samples = [
        sample.with_targets(advantage=advantage, old_log_prob=-5)
        for sample, advantage in zip(as_samples(EPISODES), ADVANTAGES, strict=True)
    ]
    for ours, expected in zip(actor.infer(samples), plain, strict=True):
        np.testing.assert_allclose(ours, expected.detach(), atol=1e-4)
    loss = partial(policy_loss, rl=RLConfig(policy_loss="gspo"), kl_coef=0.0)
    terms = actor.backward(weighted(samples, token_level=False), loss)
    ratios, advantages = torch.stack([(each + 5).mean().exp() for each in plain]), torch.tensor(ADVANTAGES)
    (-torch.minimum(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages).mean()).backward()
    assert_gradients(actor, model)
    logged = np.concatenate([turn.log_probs for episode in EPISODES for turn in episode.turns])
    assert terms["rollout/logprob_gap"] == pytest.approx(np.abs(logged + 5).mean(), rel=1e-4)


def check_critic(critic, model):
    samples = [sample.with_targets(old_value=0, returns=1) for sample in as_samples(EPISODES)]
    critic.backward(weighted(samples, token_level=True), partial(value_loss, clip_range=1e3))
    ((torch.cat(turn_by_turn(partial(values, model))) - 1).square().mean() / 2).backward()
    assert_gradients(critic, model)


@torch.no_grad()
def check_rewards(reward, model):
    lasts = [episode.turns[-1] for episode in EPISODES]
    plain = [model(torch.tensor([[*turn.context, *turn.ids]])).logits.item() for turn in lasts]
    np.testing.assert_allclose(model_rewards(reward, EPISODES), plain, atol=1e-4)


@pytest.mark.parametrize("sizes", [{}, {"tp": 2, "sp": True, "cp": 2}], ids=["one-rank", "tp2-sp-cp2"])
def test_the_actor_the_critic_and_the_reward_model(tmp_path, sizes):
    folder, scorer = model_folder(), classifier(model_folder(seed=1))
    scorer.save_pretrained(tmp_path)
    keys, ranks = layout(**sizes)
    sections = {name: {"load": str(tmp_path), **keys} for name in ("critic_config", "reward_config")}
    rl = {"init_kl_coef": 0, "reward_resource": {"num_npus": ranks}}
    config = make_config(folder, "ray_ppo", rl=rl, sections=sections, **sizes)
    sources = {
        name: open_source(name, role, describe(name, role)[0], config.run)
        for name, role in config.roles.items()
    }
    with ForkedCluster(TIMEOUT_S) as cluster:
        roles = start_roles(config, sources, cluster, Probe)
        check_actor(roles["actor"], language_model(folder))
        check_critic(roles["critic"], scorer)
        check_rewards(roles["reward"], scorer)


def test_an_episode_over_the_budget_raises_the_default_and_never_a_stated_one():
    rng = np.random.default_rng(0)
    turns = [(np.append(n, rng.integers(0, VOCAB, 59)), rng.integers(0, VOCAB, 10)) for n in range(30)]
    samples, model = as_samples([episode_of(0, turns)]), language_model(model_folder())
    with running_actor(make_config(model_folder())) as actor:
        (ours,) = actor.infer(samples)
    plain = torch.cat([distribution(model, context.tolist(), ids.tolist(), 0.7)[0] for context, ids in turns])
    np.testing.assert_allclose(ours, plain.detach(), atol=1e-4)
    with (
        running_actor(make_config(model_folder(), rl={"actor_max_packing_token_size": 2099})) as actor,
        pytest.raises(RunError, match=r"rl_config.actor_max_packing_token_size from 2099 to 2100"),
    ):
        actor.infer(samples)
