"""The built-in sampler against transformers, and what the trainer does with its samples."""

import itertools
import json
import shutil

import numpy as np
import pytest
import torch
from transformers import (
    AutoTokenizer,
    LogitsProcessorList,
    MinPLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from mindspeed_rl_port.cluster.launch import ForkedCluster
from mindspeed_rl_port.config.schema.generation import SamplingConfig
from mindspeed_rl_port.loops.launch import train
from mindspeed_rl_port.rollout.backend import Progress
from mindspeed_rl_port.rollout.builtin.choose import choose_tokens
from mindspeed_rl_port.rollout.handle import complete
from mindspeed_rl_port.rollout.turns import Request
from tests.oracles.plain_algorithms import distribution, language_model, replay_on_policy
from tests.support.recorded_run import STOPS, Recording, RecordingWorker, policy_folder, record, run_config
from tests.support.sampling import loaded
from tests.support.tiny import TIMEOUT_S, make_config, model_folder, running_actor

PROMPTS = [np.arange(20, 20 + length) for length in (1, 9, 4)]


@pytest.mark.parametrize(
    "cuts",
    [{}, {"top_k": 5}, {"top_p": 0.7}, {"min_p": 0.2}, {"min_p": 0.05, "top_k": 8, "top_p": 0.8}],
    ids=str,
)
def test_tokens_are_drawn_from_the_truncated_distribution(cuts):
    log_probs = (2 * torch.randn(1, 30, generator=torch.Generator().manual_seed(0))).log_softmax(1)
    warpers = {"min_p": MinPLogitsWarper, "top_k": TopKLogitsWarper, "top_p": TopPLogitsWarper}
    expected = LogitsProcessorList(warpers[name](value) for name, value in cuts.items())(
        None, log_probs
    ).softmax(1)[0]
    grid = torch.arange(1, 10_001) / 10_000
    shares = choose_tokens(log_probs.expand(len(grid), -1), grid, SamplingConfig(**cuts)).bincount(
        minlength=30
    ) / len(grid)
    torch.testing.assert_close(shares, expected, atol=2e-4, rtol=0)
    assert not shares[expected == 0].any()


@pytest.mark.parametrize("family", ["qwen2", "gpt_oss", "deepseek_v3"])
def test_completions_follow_transformers_however_they_are_batched(family):
    folder, model = model_folder(family), language_model(model_folder(family))
    requests = [Request(prompt, seed) for i, prompt in enumerate(PROMPTS) for seed in range(i, i + 5)]
    runs = []
    for limits in ({}, {"max_num_seqs": 3, "max_num_batched_tokens": 4}):
        sections = {"generate_config": limits | {"sampling_config": {"max_tokens": 12, "temperature": 0.7}}}
        with running_actor(make_config(folder, sections=sections)) as actor:
            rollout = loaded(actor, STOPS)
            runs.append(complete(rollout, requests))
            greedy = complete(rollout, [Request(prompt, 0, greedy=True) for prompt in PROMPTS])
    assert [c.ids.tolist() for c in runs[0]] == [c.ids.tolist() for c in runs[1]]
    assert len({len(completion.ids) for completion in runs[0]}) > 3
    for index, completion in enumerate(runs[0]):
        ids = completion.ids.tolist()
        assert not set(ids[:-1]) & set(STOPS) and (ids[-1] in STOPS or len(ids) == 12)
        plain = distribution(model, PROMPTS[index // 5].tolist(), ids, 0.7)[0]
        np.testing.assert_allclose(completion.log_probs, plain.detach(), atol=1e-4)
    for prompt, completion in zip(PROMPTS, greedy, strict=True):
        plain = model.generate(
            torch.tensor(prompt)[None], max_new_tokens=12, do_sample=False, eos_token_id=STOPS
        )
        assert completion.ids.tolist() == plain[0, len(prompt) :].tolist()


def test_samples_differ_within_a_group_and_not_between_rank_counts(tmp_path):
    def responses(name, **settings):
        rows, run = (
            [{"question": "a", "answer": "1"}],
            {"train_iters": 2, "lr": 0.0} | settings.pop("run", {}),
        )
        sampling, rl = {"max_tokens": 16, "ignore_eos": True}, {"n_samples_per_prompt": 4}
        recording = record(run_config(tmp_path / name, "ray_grpo", rows, None, run, rl, sampling, **settings))
        return [tuple(row["response_ids"]) for iteration in (1, 2) for row in recording.rollouts(iteration)]

    alone = responses("one")
    assert len(set(alone)) == 8 and {len(response) for response in alone} == {16}
    assert responses("two", dp=2) == alone
    assert not set(responses("seed", run={"seed": 5})) & set(alone)


def test_one_temperature_and_no_truncation_in_any_log_prob(tmp_path):
    rl = {"importance_sampling_cap": 2, "entropy_coeff": 0.1, "init_kl_coef": 0.1, "epochs": 2}
    sampling = {"temperature": 0.5, "top_k": 4, "max_tokens": 8}
    config = run_config(tmp_path, "ray_grpo", run={"lr": 0.0}, rl=rl, sampling=sampling)
    run = record(config)
    replay_on_policy(config, run)
    metrics = [run.metrics[1][name] for name in ("rollout/logprob_error", "actor/ppo_kl", "actor/kl_loss")]
    assert metrics == pytest.approx([1, 0, 0], abs=1e-5)


A, B, MERGED, UNKNOWN = 68, 69, 100, 120


class FixedResponses(RecordingWorker):
    """It loads a model as a user's code might, in a process whose torch has been patched."""

    def __init__(self, config, *others):
        super().__init__(config, *others)
        self._plain = language_model(config.actor.load).requires_grad_(False)
        self._temperature = config.generate.sampling_config.temperature

    def generate(self, assignments, stop_ids):
        responses = itertools.cycle(([A, B], [B, UNKNOWN, A, A], [A, B, B]))
        finished = {assignment.ticket: Progress() for assignment in assignments}
        for (ticket, request, _), ids in zip(assignments, responses, strict=False):
            log_probs = distribution(self._plain, request.context.tolist(), ids, self._temperature)[0]
            finished[ticket].extend(ids, log_probs.tolist(), finished=True)
        return finished


def test_training_takes_the_samplers_ids_not_their_text(tmp_path):
    folder = shutil.copytree(policy_folder(vocab_size=128), tmp_path / "model")
    saved = json.loads((folder / "tokenizer.json").read_text())
    saved["model"]["vocab"]["ab"], saved["model"]["merges"] = MERGED, [["a", "b"]]
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    assert AutoTokenizer.from_pretrained(folder).encode("ab") == [MERGED]
    config = run_config(tmp_path, "ray_grpo", model=folder)
    with ForkedCluster(TIMEOUT_S) as cluster:
        train(config, cluster, FixedResponses)
    run = Recording(tmp_path)
    rows = [(row["response"], row["response_ids"]) for row in run.rollouts(1)[:2]]
    assert rows == [("ab", [A, B]), ("baa", [B, UNKNOWN, A, A])]
    replay_on_policy(config, run)


def test_stop_tokens_come_from_every_place_that_names_one(tmp_path):
    folder = shutil.copytree(model_folder(eos_token_id=[40, 41, 42, 43]), tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [50, 51, 52, 53]}))
    rl, sampling = {"n_samples_per_prompt": 32}, {"max_tokens": 60, "temperature": 5.0}
    rows = record(run_config(tmp_path, "ray_grpo", model=folder, rl=rl, sampling=sampling)).rollouts(1)
    assert {row["response_ids"][-1] for row in rows if len(row["response_ids"]) < 60} == {
        2,
        *range(40, 44),
        *range(50, 54),
    }
