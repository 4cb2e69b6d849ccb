"""Runs at staleness 2 against plain transformers: each token's log-prob at its version, and all gradients."""

import time
from contextlib import nullcontext
from statistics import fmean
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from mindspeed_rl_port.engine.worker import Worker
from mindspeed_rl_port.errors import RunError
from mindspeed_rl_port.loops.batch import Batch
from mindspeed_rl_port.loops.updates import _take_steps
from mindspeed_rl_port.packing.sample import Sample
from mindspeed_rl_port.rollout.builtin.batch import RunningBatch
from mindspeed_rl_port.rollout.separate.worker import SamplerWorker
from mindspeed_rl_port.run import sampling
from tests.oracles.plain_algorithms import importance_weight, replay_on_policy
from tests.support.recorded_run import LAYOUTS, QUESTIONS, Recording, policy_folder, record, run_config
from tests.support.resumable import run
from tests.support.talking_agents import agent_config
from tests.support.tiny import layout, model_folder

slow = pytest.mark.slow
STALE = {"max_staleness": 2, "groups_in_flight": 6}
FILTERED = {
    "verifier_function": ["tests.support.user_functions:parity"],
    "n_samples_per_prompt": 2,
    "filter_groups_enable": True,
    "filter_groups_max_batches": 0,
}


def stale_config(folder, stage, rl, labels=("1",), run=None, **others):
    """Many responses outlast a step of the sampler, which is where an update can cut in."""
    rows = [{"question": q, "answer": labels[i % len(labels)]} for i, q in enumerate(QUESTIONS)]
    model = model_folder("qwen3", eos_token_id=[2, 3, 4])
    run = {"train_iters": 5, "global_batch_size": 2, "lr": 0.01, **(run or {})}
    return run_config(folder, stage, rows, model, run, STALE | rl, {"max_tokens": 100}, **others)


def matching_run(config):
    """The replay also holds each token to the bound."""
    recording = record(config)
    replayed = replay_on_policy(config, recording)
    for iteration, rows in replayed.items():
        lags, logged = torch.cat([row["lag"] for row in rows]).double(), recording.metrics[iteration]
        expected = [lags.mean().item(), lags.max().item(), (lags > 0).double().mean().item()]
        assert [logged[f"staleness/{name}"] for name in ("mean", "max", "ratio")] == pytest.approx(expected)
        assert logged.get("rollout/logprob_error", 1) == pytest.approx(1, abs=1e-4)
    rows = [row for rows in replayed.values() for row in rows]
    turns = [turn for row in rows for turn in row.get("turns", [row])]
    spanning = sum(len(set(turn["versions"])) > 1 for turn in turns)
    print(f"{spanning} of {len(turns)} responses span versions")
    # A filter uses groups up, so on separate devices the clock decides if one waits for two updates.
    may_stay_below = config.rl.filter_groups_enable and config.rl.rollout_resource.num_npus
    assert max(row["lag"].max() for row in rows) == 2 or may_stay_below
    assert spanning
    return recording, replayed


def assert_weights_metrics(logged, steps, rl):
    """`steps` holds the rows that each optimizer step computed."""
    figures = []
    for rows in steps:
        weights = torch.cat([importance_weight(row, rl) for row in rows])
        ess = weights.sum() ** 2 / (len(weights) * weights.square().sum())
        truncated, masked = (weights == rl.importance_sampling_cap).float(), (weights == 0).float()
        figures.append([ess, weights.mean(), truncated.mean(), masked.mean()])
    names = [f"importance/{name}" for name in ("ess", "mean", "truncated", "masked")]
    assert [logged[name] for name in names] == pytest.approx(
        list(map(fmean, zip(*figures, strict=True))), abs=1e-4
    )


def test_grpo_with_truncation_and_masking(tmp_path):
    rl = {"importance_sampling_cap": 1.2, "importance_sampling_range": [0.5, 2], "mini_batch_size": 1}
    rl |= {"init_kl_coef": 0.1, "entropy_coeff": 0.01}
    config = stale_config(tmp_path, "ray_grpo", rl, **LAYOUTS["tp2-sp-cp2"])
    recording, replayed = matching_run(config)
    for iteration, rows in replayed.items():
        assert_weights_metrics(recording.metrics[iteration], [rows[:3], rows[3:]], config.rl)
    for name in ("importance/truncated", "importance/masked"):
        assert max(row[name] for row in recording.metrics.values()) > 0.02


class Relabelled(Recording):
    """Its log says that every token is one version newer than it is, where that is possible."""

    def rollouts(self, iteration):
        rows = super().rollouts(iteration)
        return [row | {"versions": [min(v + 1, iteration - 1) for v in row["versions"]]} for row in rows]


def test_the_replay_fails_on_a_wrong_version_and_without_the_correction(tmp_path):
    """With one step an iteration, and so with no pass for the old log-probs."""
    config = stale_config(tmp_path, "ray_grpo", {"init_kl_coef": 0})
    recording, _ = matching_run(config)
    assert not any("timing/old_log_p" in row for row in recording.metrics.values())
    with pytest.raises(AssertionError, match="from that of its logged version") as failure:
        replay_on_policy(config, Relabelled(tmp_path))
    print(failure.value)
    uncorrected = config.model_copy(
        update={"rl": config.rl.model_copy(update={"importance_sampling_cap": None})}
    )
    with pytest.raises(AssertionError) as failure:
        replay_on_policy(uncorrected, recording)
    assert failure.traceback[-1].name == "assert_same_gradients"


@slow
@pytest.mark.parametrize("loss", ["gspo", "cispo"])
def test_other_losses_with_skipped_samples(tmp_path, loss):
    rl = {"policy_loss": loss, "importance_sampling_cap": 1.2, "importance_sampling_range": [0.5, 2]}
    rl |= {"verifier_function": ["tests.support.user_functions:by_label"], "init_kl_coef": 0, "epochs": 2}
    rl |= {"groups_in_flight": 9, "clip_ratio": 0.6}  # at 0.2, GSPO clips a whole step and leaves no gradient
    labels, run = ("1", "1", "constant"), {"global_batch_size": 3, "train_iters": 4}
    config = stale_config(tmp_path, "ray_grpo", rl, labels, run, dp=2)
    recording, replayed = matching_run(config)
    assert sum(row["train/skipped_samples"] for row in recording.metrics.values()) == 12
    for iteration, rows in replayed.items():
        computed = [row for row in rows if row["label"] != "constant"]
        assert_weights_metrics(recording.metrics[iteration], [computed], config.rl)


@slow
def test_dapo_with_filtering(tmp_path):
    rl = FILTERED | {"importance_sampling_range": [0.5, 5]}
    rl |= {"clip_higher_enable": True, "clip_ratio_low": 0.2, "clip_ratio_high": 0.28, "epochs": 2}
    config = stale_config(tmp_path, "ray_dapo", rl, **LAYOUTS["pp2-dp2"])
    _, replayed = matching_run(config)
    for rows in replayed.values():  # a full batch, and every group varies
        assert np.reshape([row["reward"] for row in rows], (2, 2)).sum(1).tolist() == [1, 1]
    assert max(row["position"] for row in replayed[5]) >= 5 * 2  # the filter has dropped some


@slow
def test_ppo_with_kl_in_the_rewards(tmp_path):
    rl = {"use_kl_in_reward": True, "init_kl_coef": 0.1, "kl_penalty": "kl", "gamma": 0.9, "critic_warmup": 1}
    critic = {"critic_config": layout(dp=2)[0] | {"lr": 0.01}}
    run = {"ref_model": str(policy_folder(seed=1))}
    matching_run(stale_config(tmp_path, "ray_ppo", rl, run=run, sections=critic, tp=2))


def stale_agent_config(folder, rl):
    rl = STALE | rl | {"max_total_response_length": 400, "token_level_loss": False}
    run = {"train_iters": 4, "global_batch_size": 2, "lr": 0.01}
    stops = {"max_tokens": 80, "stop_token_ids": list(range(300, 325))}
    return agent_config(folder, "every_shape", run=run, rl=rl, questions="abcdef", sampling=stops)


@slow
def test_an_agent_whose_turns_fork(tmp_path):
    matching_run(stale_agent_config(tmp_path, {}))


class SlowSampler(SamplerWorker):
    """Otherwise a tiny model's responses might all end during an update."""

    def __init__(self, *args):
        super().__init__(*args)
        choose = RunningBatch._choose

        def choose_slowly(*args):
            time.sleep(0.03)
            choose(*args)

        RunningBatch._choose = choose_slowly


ON_SEPARATE_DEVICES = {
    "grpo": lambda folder, rl: stale_config(folder, "ray_grpo", rl, tp=2, sp=True),
    "dapo": lambda folder, rl: stale_config(folder, "ray_dapo", rl | FILTERED),
    "ppo": lambda folder, rl: stale_config(folder, "ray_ppo", rl | {"use_kl_in_reward": True}),
    "agent": stale_agent_config,
}


@slow
@pytest.mark.parametrize("make_config", ON_SEPARATE_DEVICES.values(), ids=ON_SEPARATE_DEVICES)
def test_on_separate_devices(tmp_path, monkeypatch, make_config):
    """The clock decides these tokens, so nothing is masked or clipped: rounding could cross such an edge."""
    monkeypatch.setattr(sampling, "SamplerWorker", SlowSampler)
    matching_run(make_config(tmp_path, {"rollout_resource": {"num_npus": 1}}))


class WrongAfterTwoUpdates(Worker):
    def begin_iteration(self, iteration):
        super().begin_iteration(iteration)
        self._iteration = iteration

    def generate(self, *args):
        return self._spoiled(super().generate(*args))

    def pause_sampler(self):
        return self._spoiled(super().pause_sampler())

    def _spoiled(self, progresses):
        for progress in progresses.values():
            np.asarray(progress.log_probs)[:] -= 1.5 * (self._iteration > 2)
        return progresses


@slow
def test_the_guard_measures_a_wrong_sampler_on_current_tokens_alone(tmp_path):
    """A sound sampler draws the same tokens, and shows that the third batch has both kinds."""
    sound, config = (stale_config(tmp_path / name, "ray_grpo", {"groups_in_flight": 3}) for name in "ab")
    run(sound)
    assert 0.1 < Recording(tmp_path / "a").metrics[3]["staleness/ratio"] < 0.9
    with pytest.raises(RunError, match=r"not running the same model.* 1\.5 a token"):
        run(config, WrongAfterTwoUpdates)


@pytest.mark.parametrize(("current", "stops"), [(0, False), (31, False), (32, True)])
def test_a_few_current_tokens_cannot_stop_a_run(tmp_path, current, stops):
    """Each of them is off by 2 nats."""
    sample = Sample(0, np.arange(3), np.arange(40)).with_targets(is_stale=np.arange(40) >= current)
    actor = Mock(settings=(config := stale_config(tmp_path, "ray_grpo", {})).actor)
    actor.backward.return_value, actor.step.return_value = {"rollout/logprob_gap": 2 * current / 40}, {}
    batch = Batch([], [sample], [[0]], [[0]], {})
    with pytest.raises(RunError, match="differ by 2 a token") if stops else nullcontext():
        metrics = _take_steps(actor, None, batch, config, 1)
        assert metrics == pytest.approx({"rollout/logprob_gap": 2} if current else {})
