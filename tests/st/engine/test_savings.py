"""Work that the trainer leaves out, and that the gradient does not miss."""

from collections import Counter
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks import context_traffic, planning
from mindspeed_rl_port.algorithms.losses import policy_loss
from mindspeed_rl_port.algorithms.weights import weighted
from mindspeed_rl_port.config.schema.rl import RLConfig
from mindspeed_rl_port.devices import matmul
from mindspeed_rl_port.memory import working_sizes
from mindspeed_rl_port.models import heads
from mindspeed_rl_port.rollout.builtin.cache import CacheSize, GroupCache, Span
from mindspeed_rl_port.verify.compare import ragged_batch
from tests.oracles.plain_algorithms import replay_on_policy
from tests.support.recorded_run import OPTIMIZER, QUESTIONS, policy_folder, record, run_config
from tests.support.tiny import (
    GROUPS,
    VOCAB,
    Probe,
    assert_matches,
    make_config,
    model_folder,
    run_comparison,
    running_actor,
)

BY_LABEL = {"verifier_function": ["tests.support.user_functions:by_label"], "init_kl_coef": 0}
HALF_FLAT = [
    {"question": q, "answer": label} for q, label in zip(QUESTIONS, ["constant", "1"] * 2, strict=False)
]


@pytest.mark.parametrize(
    ("rl", "sizes"),
    [
        ({}, {}),
        ({"token_level_loss": False, "mini_batch_size": 2, "epochs": 2}, {"tp": 2, "cp": 2}),
        ({"adv_estimator": "dr_grpo", "mini_batch_size": 2}, {}),
    ],
    ids=["one-step", "four-steps", "dr-grpo"],
)
def test_groups_without_an_advantage_get_no_pass(tmp_path, rl, sizes):
    config = run_config(tmp_path, "ray_grpo", HALF_FLAT, rl=BY_LABEL | rl, **sizes)
    run = record(config)
    replay_on_policy(config, run)  # which runs every sample
    metrics, varied = run.metrics[1], [row for row in run.rollouts(1) if row["group"] % 2]
    tokens = sum(len(row["response_ids"]) for row in varied) + sum(
        len(r["prompt_ids"]) - 1 for r in varied[::3]
    )
    assert metrics["train/skipped_samples"] == 6
    assert metrics["tokens/useful"] == tokens * config.rl.epochs
    assert metrics["rollout/logprob_error"] == pytest.approx(1, abs=1e-4)
    assert ("timing/old_log_p" in metrics) == ("mini_batch_size" in rl)


@pytest.mark.parametrize("term", [{"entropy_coeff": 0.1}, {"init_kl_coef": 0.1}], ids=str)
def test_another_term_needs_every_group(tmp_path, term):
    reference = {"ref_model": str(policy_folder(seed=1))} if "init_kl_coef" in term else {}
    config = run_config(tmp_path, "ray_grpo", HALF_FLAT, run=reference, rl=BY_LABEL | term)
    run = record(config)
    replay_on_policy(config, run)
    assert run.metrics[1]["train/skipped_samples"] == 0


def test_a_balance_loss_needs_every_group(tmp_path):
    model = policy_folder(family="qwen3_moe")
    run = record(run_config(tmp_path, "ray_grpo", HALF_FLAT, model, rl=BY_LABEL, moe_aux_loss_coeff=0.1))
    assert run.metrics[1]["train/skipped_samples"] == 0


def test_a_step_without_any_advantage_is_still_taken(tmp_path):
    """Adam's momentum moves the weights, as it would after a pass that gave zeros."""
    rows = [{"question": "go on", "answer": label} for label in ("1", "1", "constant", "constant")]
    rl, repeated = BY_LABEL | {"mini_batch_size": 2}, {"keep_duplicates": True}
    run = record(run_config(tmp_path, "ray_grpo", rows, run=repeated, rl=rl, clip_grad=0))
    first, second = run.steps("actor")
    assert run.metrics[1]["train/skipped_samples"] == 3
    assert not any(gradient.any() for gradient in second["gradients"].values())
    weight = torch.from_numpy(first["before"]["lm_head.weight"])
    adam = torch.optim.AdamW([weight], OPTIMIZER["lr"], eps=OPTIMIZER["adam_eps"])
    for step in (first, second):
        weight.grad = torch.from_numpy(step["gradients"]["lm_head.weight"])
        adam.step()
    np.testing.assert_allclose(second["after"]["lm_head.weight"], weight, atol=1e-6)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.largest_new = Counter(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.names[function.overloadpacket.__name__] += 1
        given, made = (
            {x.untyped_storage().data_ptr(): x.numel() for x in tree_leaves(tree) if torch.is_tensor(x)}
            for tree in (args, result)
        )
        self.largest_new = max([self.largest_new, *(made[address] for address in made.keys() - given.keys())])
        return result


class Watching(Probe):
    def entropy_gradients(self, *args):
        with patch.object(heads._LogProbs, "backward", wraps=heads._LogProbs.backward) as backward:
            self.backward(*args)
        return {call.args[2] is not None for call in backward.call_args_list}

    def operations(self, method, *args):
        with Operations() as operations:
            getattr(self, method)(*args)
        return set(operations.names)


def test_entropy_gets_a_gradient_only_in_the_loss_and_adam_is_fused():
    samples = [s.with_targets(advantage=1, sampler_log_prob=-4) for s in ragged_batch(GROUPS, VOCAB)]
    with running_actor(make_config(model_folder()), Watching) as actor:
        for coefficient in (0.0, 0.1):
            loss = partial(policy_loss, rl=RLConfig(entropy_coeff=coefficient), kl_coef=0.0)
            seen = actor.group.call_all("entropy_gradients", "actor", [weighted(samples, True)], loss, 1)
            assert seen == [{bool(coefficient)}]
        assert "_fused_adamw_" in actor.group.call_all("operations", "step", "actor", 1e-3)[0]


def test_a_decoding_step_copies_no_cache_and_reads_each_prompt_once():
    prompt, answer, samples, dim = 300, 200, 8, 64
    cache, step = GroupCache(torch.float32), torch.randn(3, samples, 1, 1, dim)
    cache.resize(CacheSize(1, prompt, samples, answer))
    cache.prefill(0, *torch.randn(3, 1, 1, prompt, dim), 1.0, [Span(0, prompt)], [prompt])
    grid = cache.grid([Span(0, prompt, row, answer) for row in range(samples)])
    with Operations() as last:
        cache.decode(0, *step, 1.0, grid)
    assert last.largest_new == samples * (prompt + answer) < prompt * dim  # the scores, and no keys


class Budgets(Probe):
    def infer(self, role, micro_batches):
        self.count = len(micro_batches)
        return super().infer(role, micro_batches)

    def micro_batches(self):
        return self.count


@pytest.mark.parametrize(("rl", "count"), [({}, 2), ({"max_packing_token_size": 2048}, 1)])
def test_a_cpu_lowers_only_the_default_budget(rl, count):
    with running_actor(make_config(model_folder(), rl=rl), Budgets) as actor:
        actor.infer(ragged_batch([(60, [16, 16])] * 20, VOCAB))
        assert actor.group.call_all("micro_batches") == [count]


class SmallChunks(Probe):
    def __init__(self, *args):
        working_sizes.CHUNK_LOGITS, working_sizes.MIN_CHUNK_COLUMNS = 1, 8
        super().__init__(*args)


@pytest.mark.parametrize(
    "keys", [{"cp": 2}, {"lora_target_modules": "all-linear"}], ids=["trained", "frozen"]
)
def test_the_vocabulary_in_many_chunks(keys):
    assert_matches(model_folder(tie_word_embeddings=True), worker=SmallChunks, tp=2, sp=True, **keys)


class Widening(Probe):
    def __init__(self, *args):
        matmul.cpu_multiplies_bf16 = lambda: False
        super().__init__(*args)


class NotWidening(Probe):
    def __init__(self, *args):
        if not matmul.cpu_multiplies_bf16():  # torch then emulates it, but oneDNN cannot pack its weights
            torch.backends.mkldnn.is_available = lambda: False
        matmul.cpu_multiplies_bf16 = lambda: True
        super().__init__(*args)


@pytest.mark.parametrize("worker", [Widening, NotWidening])
def test_bf16_with_and_without_its_arithmetic(worker):
    checks = run_comparison(make_config(model_folder(), run={"bf16": True}), worker=worker, updates=1)
    assert not [check for check in checks if not check.passed]


@pytest.mark.parametrize(("algo", "calls", "backward"), [("ring", 3, 1.5), ("ulysses", 1, 1)])
def test_context_parallelism_sends_no_spare_bytes(algo, calls, backward):
    """The ring's key gradients travel in fp32."""
    counts, least = context_traffic.measure(algo, 3, 6, 3, shared=False)
    assert counts[:2] == (calls, calls)
    assert counts[2:] == pytest.approx((least[2], least[3] * backward), rel=0.01)


def test_ulysses_sends_one_kv_head_to_a_rank_even_with_padded_heads():
    counts, least = context_traffic.measure("ulysses", 4, 14, 2, shared=False)
    assert counts[2] == pytest.approx(least[2] * (4 + 1) / (3.5 + 1), rel=0.01)


def test_a_clusters_batch_is_planned_without_waste():
    samples, sizes = planning.long_tailed(planning.SAMPLES), planning.Sizes(tp=2, pp=1, ulysses=2, ring=4)
    waste = planning.simulate(samples, sizes)
    assert waste.useful >= 0.99
    assert max(waste.busiest_replica, waste.busiest_ring_rank) <= 1.03
