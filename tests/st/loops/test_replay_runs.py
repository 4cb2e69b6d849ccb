"""Whole runs whose sampler takes the lowest-scored experts. Only replay lets the trainer agree with it."""

from functools import partial

import pytest
import torch

from mindspeed_rl_port.cluster.launch import ForkedCluster
from mindspeed_rl_port.loops.launch import train
from mindspeed_rl_port.run.saved_groups import read_in_flight
from mindspeed_rl_port.storage.checkpoints import find_checkpoint
from mindspeed_rl_port.verify.forced_routes import ForcedRoutes
from tests.oracles import plain_algorithms
from tests.oracles.plain_algorithms import distribution
from tests.support.recorded_run import Recording, policy_folder, run_config
from tests.support.resumable import differing, run, run_until, stale_config
from tests.support.routes import Contrary, WithContrarySampler
from tests.support.sampling import chosen_experts
from tests.support.talking_agents import agent_config, qwen3_folder
from tests.support.tiny import TIMEOUT_S, model_folder

slow = pytest.mark.slow
REPLAY = {"routing_replay": True, "init_kl_coef": 0}
LORA = {"lora_target_modules": "all-linear", "lora_r": 2}


def contrary_run(folder, config):
    with ForkedCluster(TIMEOUT_S) as cluster:
        train(config, cluster, WithContrarySampler)
    return Recording(folder)


def as_sampled(routes, model, prompt, response, temperature):
    """The oracle first meets a turn under the weights that sampled it."""
    key, experts = (*prompt, None, *response), model.config.num_experts
    if key not in routes:
        with Contrary(experts), chosen_experts(model) as chosen:
            distribution(model, prompt, response)
        routes[key] = torch.stack(chosen, dim=1).numpy()
    with ForcedRoutes(routes[key], experts):
        return distribution(model, prompt, response, temperature)


def test_an_agent_whose_turns_fork_has_the_gradients_of_the_samplers_experts(tmp_path, monkeypatch):
    """An iteration's second step keeps the routes of the weights that sampled."""
    rl, model = REPLAY | {"mini_batch_size": 1}, qwen3_folder("qwen3_moe")
    config = agent_config(tmp_path, "every_shape", run={"train_iters": 2}, rl=rl, model=model, **LORA)
    recording = contrary_run(tmp_path, config)
    monkeypatch.setattr(plain_algorithms, "distribution", partial(as_sampled, {}))
    plain_algorithms.replay_on_policy(config, recording)
    for row in recording.metrics.values():
        assert row["rollout/logprob_gap"] < 1e-4
        assert row["routing/differing_tokens"] == pytest.approx(1)


@slow
def test_without_replay_the_same_sampler_disagrees(tmp_path):
    config = run_config(tmp_path, "ray_grpo", model=policy_folder(family="qwen3_moe"))
    row = contrary_run(tmp_path, config).metrics[1]
    assert row["rollout/logprob_gap"] > 0.1 and "routing/differing_tokens" not in row


@slow
def test_the_reference_and_the_critic_choose_their_own_experts(tmp_path):
    """The reference still has the actor's weights, so only the routes can set them apart."""
    rl = {"routing_replay": True, "init_kl_coef": 0.1, "kl_penalty": "abs", "use_kl_in_reward": True}
    critic = {"critic_config": {"load": str(policy_folder(family="glm4_moe", num_hidden_layers=4))}}
    config = run_config(tmp_path, "ray_ppo", model=policy_folder(family="qwen3_moe"), rl=rl, sections=critic)
    row = contrary_run(tmp_path, config).metrics[1]
    assert row["rollout/logprob_gap"] < 1e-4 and row["actor/kl_loss"] > 0.1


def stale_turns(folder):
    return stale_config(folder, rl=REPLAY, model=model_folder("qwen3_moe", eos_token_id=[2, 3, 4, 5]))


def stale_agent(folder):
    rl = REPLAY | {"max_staleness": 2, "groups_in_flight": 6, "max_total_response_length": 400}
    stops, model = {"max_tokens": 80, "stop_token_ids": list(range(300, 325))}, qwen3_folder("qwen3_moe")
    settings = {"train_iters": 3, "global_batch_size": 2}
    return agent_config(
        folder, "every_shape", run=settings, rl=rl, questions="abcdef", sampling=stops, model=model
    )


def resumed_after_one_iteration(folder, config):
    run_until(config, 1)
    groups = read_in_flight(find_checkpoint(folder / "run").path)
    turns = [turn for group in groups for attempt in group.attempts for turn in attempt.values()]
    assert {(t.finish_reason == "paused", t.routes is None) for t in turns} == {(True, True), (False, False)}
    run(config)
    rows = Recording(folder).metrics.values()
    assert max(row.get("rollout/logprob_gap", 0) for row in rows) < 1e-4
    assert max(row.get("routing/differing_tokens", 0) for row in rows) > 0.01  # older weights chose some
    return turns


@slow
def test_routes_in_flight_are_saved_and_the_run_ends_bit_identical(tmp_path):
    run(stale_turns(tmp_path / "whole"))
    resumed_after_one_iteration(tmp_path / "broken", stale_turns(tmp_path / "broken"))
    assert differing(tmp_path / "whole/run", tmp_path / "broken/run") == []


@slow
def test_an_agents_turns_resume_with_their_routes(tmp_path):
    """A user's agent has a thread of its own, so the clock decides which weights draw its tokens."""
    turns = resumed_after_one_iteration(tmp_path, stale_agent(tmp_path))
    assert any(turn.routes and turn.routes.kept for turn in turns)
