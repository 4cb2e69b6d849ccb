"""The vLLM back end, on the stand-in in simulator/site."""

import sys
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
import torch

from mindspeed_rl_port.algorithms.losses import policy_loss
from mindspeed_rl_port.cluster.launch import ForkedCluster
from mindspeed_rl_port.errors import RunError
from mindspeed_rl_port.packing.sample import Sample
from mindspeed_rl_port.rollout.requests import Request
from mindspeed_rl_port.trainers.roles import start_roles, weighted
from mindspeed_rl_port.trainers.rollouts import generate
from mindspeed_rl_port.verify.reference import Reference
from tests.tiny import TIMEOUT_S, Probe, actor_source, make_config, model_folder

STAND_INS = str(Path(__file__).parents[2] / "simulator" / "site")
PROMPT = np.arange(3, 35, dtype=np.int32)
OFFLOAD = {f"offload_train_{part}": True for part in ("param", "grad", "optimizer")}
TP, EP = "infer_tensor_parallel_size", "infer_expert_parallel_size"


class OnStandIn(Probe):
    def __init__(self, *args):
        sys.path.insert(0, STAND_INS)
        super().__init__(*args)
        (self.llm,) = sys.modules["vllm"].engines

    def rollout_weights(self):
        return {name: tensor.numpy() for name, tensor in self.llm.weights.whole().items()}

    def engine_field(self, name):
        return attrgetter(name)(self.llm)

    def break_reset(self):
        self.llm.resets_succeed = False


@contextmanager
def started(folder, rollout=(), sampling=(), **layout):
    settings = {"backend": "vllm", "sampling_config": {"max_tokens": 4, **dict(sampling)}, **dict(rollout)}
    config = make_config(folder, sections={"generate_config": settings}, **layout)
    source = actor_source(config)
    with ForkedCluster(TIMEOUT_S) as cluster:
        yield start_roles(config, {"actor": source}, cluster, OnStandIn)["actor"], config, source


def large_update(actor, config):
    sample = Sample(0, PROMPT, np.array([5, 6, 7], np.int32)).with_targets(
        advantage=1.0, sampler_log_prob=np.zeros(3, np.float32)
    )
    actor.update(weighted([sample], True), partial(policy_loss, rl=config.rl, kl_coef=0.0), lr=0.05)


def assert_samples_from_actor(actor, seeds=(1, 2**64 - 1, 3)):
    completions = generate(actor.group, [Request(PROMPT, seeds)], [])
    trainers = actor.infer([Sample(0, PROMPT, completion.ids) for completion in completions])
    for completion, expected in zip(completions, trainers, strict=True):
        np.testing.assert_allclose(completion.log_probs, expected, atol=1e-4)
    return completions


@pytest.mark.parametrize(
    ("family", "training", "rollout"),
    [
        ("qwen2", {"dp": 2}, {TP: 2}),
        ("qwen2", {"tp": 2}, {}),
        ("llama", {"pp": 2}, {}),
        ("qwen3_moe", {"pp": 2, "dp": 2, "ep": 2}, {TP: 2, EP: 2}),
        ("deepseek_v3", {"dp": 2, "ep": 2}, {TP: 2}),
    ],
    ids=["tp-up", "tp-down", "pp-to-dp", "ep-up", "ep-down"],
)
def test_every_engine_gets_identical_weights(family, training, rollout):
    folder = model_folder(family, tie_word_embeddings=family == "llama")
    with started(folder, rollout | OFFLOAD, **training) as (actor, config, source):
        actor.group.call_all("sync_sampler")
        (order, *_) = actor.group.call_all("engine_field", "weights.order")
        layers = [int(name.split(".")[2]) for name in order if ".layers." in name]
        assert layers == sorted(layers)
        read = source.reader()
        for weights in actor.group.call_all("rollout_weights"):
            for name in source.shapes:
                assert np.array_equal(weights[name], read(name, (slice(None),))), name

        large_update(actor, config)
        trained = actor.group.call_all("weights", "actor")[0]
        assert not np.array_equal(trained["model.norm.weight"], weights["model.norm.weight"])
        trained.setdefault("lm_head.weight", trained["model.embed_tokens.weight"])
        actor.group.call_all("sync_sampler")
        for weights in actor.group.call_all("rollout_weights"):
            assert weights.keys() == trained.keys()
            assert all(np.array_equal(weights[name], trained[name]) for name in trained)
        assert_samples_from_actor(actor)


def test_log_probs_follow_the_temperature_and_precede_truncation():
    with started(model_folder(), sampling={"temperature": 0.5, "top_k": 4}) as (actor, config, source):
        reference = Reference(source, config.actor, 0.5)
        requests = [Request(PROMPT, (1, 2)), Request(PROMPT, (3, 4), greedy=True)]
        completions = generate(actor.group, requests, [])
        for completion in completions:
            expected = reference.log_probs(Sample(0, PROMPT, completion.ids))
            torch.testing.assert_close(
                torch.tensor(completion.log_probs), expected.float(), atol=1e-4, rtol=0
            )
        first, second, greedy, greedy_again = (completion.ids.tolist() for completion in completions)
        assert first != second and greedy == greedy_again
        (stopped,) = generate(actor.group, [Request(PROMPT, (1,))], [first[1]])
        assert stopped.ids.tolist() == first[: first.index(first[1]) + 1]


def test_samples_do_not_depend_on_the_engines_and_a_rank_may_have_no_requests():
    drawn = []
    for rollout, layout in (({}, {}), ({TP: 2}, {"dp": 2})):
        with started(model_folder(), rollout, **layout) as (actor, _, _):
            for seeds in ((1, 2, 3), (9,)):
                drawn.append(
                    [completion.ids.tolist() for completion in assert_samples_from_actor(actor, seeds)]
                )
    assert drawn[:2] == drawn[2:]


def test_the_prefix_cache_does_not_outlive_a_sync():
    with started(model_folder()) as (actor, config, _):
        before = assert_samples_from_actor(actor)
        assert actor.group.call_all("engine_field", "prefixes")[0]
        large_update(actor, config)
        actor.group.call_all("sync_sampler")
        after = assert_samples_from_actor(actor)
        assert abs(before[0].log_probs[0] - after[0].log_probs[0]) > 0.01
        actor.group.call_all("break_reset")
        with pytest.raises(RunError, match="enable_prefix_caching=false"):
            actor.group.call_all("sync_sampler")


def test_square_experts_survive_any_number_of_sleeps():
    with started(model_folder("qwen3_moe", moe_intermediate_size=32), OFFLOAD) as (actor, _, _):
        first = assert_samples_from_actor(actor)
        for syncs in (0, 1, 2):
            assert actor.group.call_all("engine_field", "asleep") == [{"weights", "kv_cache"}]
            for _ in range(syncs):
                actor.group.call_all("sync_sampler")
            for old, new in zip(first, assert_samples_from_actor(actor), strict=True):
                assert np.array_equal(old.ids, new.ids) and np.array_equal(old.log_probs, new.log_probs)
