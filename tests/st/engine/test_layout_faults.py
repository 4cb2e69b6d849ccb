"""Faults that other trainers shipped in packing, normalisation, gradients, batching and memory.

A group is (prompt length, response lengths). Matching covers each token's log-prob, so a mean hides nothing.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mindspeed_rl_port.algorithms.losses import policy_loss
from mindspeed_rl_port.algorithms.weights import weighted
from mindspeed_rl_port.config.schema.rl import RLConfig
from mindspeed_rl_port.engine import engine
from mindspeed_rl_port.memory.working_sizes import CHUNK_LOGITS
from mindspeed_rl_port.packing.stream import build_stream
from mindspeed_rl_port.verify.compare import ragged_batch
from tests.support.tiny import VOCAB, Probe, assert_matches, make_config, model_folder, running_actor

TP2_SP = {"tp": 2, "sp": True}
EIGHT_TOKENS = {
    "rl": {"use_dynamic_bsz": True, "max_packing_token_size": 8, "max_prompt_length": 5},
    "sampling": {"max_tokens": 4},
}


def sequences(*lengths):
    """Unrelated samples of these total lengths."""
    return [(length // 2, [length - length // 2]) for length in lengths]


def test_packing_with_sequence_parallelism():
    assert_matches(model_folder("qwen2"), sequences(5, 8, 3), updates=1, **TP2_SP)


def test_a_pack_of_17167_tokens():
    groups = [*[(1000, [11])] * 16, (1000, [8])]
    assert len(build_stream(ragged_batch(groups, VOCAB), True).tokens) == 17_167
    rl = {"max_prompt_length": 1001, "max_packing_token_size": 20_000}
    assert_matches(model_folder(num_hidden_layers=1), groups, updates=1, rl=rl, **TP2_SP)


@pytest.mark.parametrize("algo", ["ring", "ulysses"])
def test_packs_of_every_remainder(algo):
    groups = sequences(*range(2, 11))
    assert_matches(model_folder(), groups, updates=1, micro_batch_size=1, cp=2, algo=algo, **TP2_SP)


@pytest.mark.parametrize("dp", [1, 2, 4])
def test_249_rows_in_micro_batches_of_2(dp):
    groups = sequences(*(2 + row % 5 for row in range(249)))
    assert_matches(model_folder(num_hidden_layers=1), groups, updates=1, dp=dp, micro_batch_size=2)


@pytest.mark.parametrize("micro_batch_size", [1, 3])
def test_a_rank_with_no_real_token(micro_batch_size):
    assert_matches(model_folder(), sequences(2, 3, 17), 1, micro_batch_size=micro_batch_size, cp=2, **TP2_SP)


class JunkPadding(Probe):
    """Every micro-batch gets other tokens and positions in its padding."""

    def __init__(self, *args):
        super().__init__(*args)
        pack = engine.pack

        def with_junk(*args):
            packed = pack(*args)
            padding = packed.segments == 0
            packed.tokens[padding] = torch.randint(VOCAB, (int(padding.sum()),))
            packed.positions[padding] = torch.randint(1000, (int(padding.sum()),))
            return packed

        engine.pack = with_junk


@pytest.mark.parametrize("lengths", [(8,), (9, 8), (8, 5, 4, 12)], ids=str)
def test_padding_has_no_effect(lengths):
    """One input token fewer than each length: 7; then 8 and 7; then chunk edges inside both responses."""
    rl = {"use_remove_padding": len(lengths) < 4}
    assert_matches(model_folder(), sequences(*lengths), worker=JunkPadding, cp=2, rl=rl)


@pytest.mark.parametrize("dp", [1, 2])
@pytest.mark.parametrize("micro_batch_size", [1, 2, 4, None])
def test_the_token_mean_ignores_the_split(dp, micro_batch_size):
    rl = {"max_prompt_length": 4, "max_packing_token_size": 24}
    settings = {"dp": dp, "micro_batch_size": micro_batch_size, "rl": rl, "sampling": {"max_tokens": 21}}
    assert_matches(model_folder(), [(3, [1, 1, 9, 21])], updates=1, **settings)


@pytest.mark.parametrize("cp", [1, 2, 4])
def test_one_loss_token(cp):
    assert_matches(model_folder(), [(15, [1])], updates=1, cp=cp)


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
@pytest.mark.parametrize(("dp", "cp"), [(4, 1), (2, 2), (1, 4)])
def test_the_gradients_scale_is_the_same_on_four_ranks(family, dp, cp):
    assert_matches(model_folder(family), updates=1, dp=dp, cp=cp)


def test_vocabulary_shards_without_a_target():
    """The loss has an entropy term, at temperature 0.7, on fp32 logits."""
    assert_matches(model_folder(vocab_size=128), updates=1, highest_id=63, tp=2)


def test_a_vocabulary_shard_that_is_all_padding():
    folder = model_folder(vocab_size=5, num_key_value_heads=4)
    assert_matches(folder, tp=4)


@pytest.mark.parametrize("lengths", [(8,), (8, 8, 8, 8, 2, 2), (8,) * 5, (5,) * 4], ids=str)
def test_ranks_with_uneven_numbers_of_micro_batches(lengths):
    assert_matches(model_folder("qwen3_moe"), sequences(*lengths), updates=1, dp=2, ep=2, **EIGHT_TOKENS)


@pytest.mark.parametrize("count", [1, 3, 5])
def test_an_interleaved_pipeline_takes_any_number_of_samples(count):
    settings = {"pp": 2, "num_layers_per_virtual_pipeline_stage": 1, **EIGHT_TOKENS}
    assert_matches(model_folder(num_hidden_layers=4), sequences(*[8] * count), updates=1, **settings)


class WithinBudget(Probe):
    def backward(self, role, micro_batches, *args):
        assert all(len(build_stream(batch, False).tokens) <= 100 for batch in micro_batches)
        return super().backward(role, micro_batches, *args)


def test_padded_rows_stay_within_the_budget():
    rl = {"use_remove_padding": False, "max_packing_token_size": 100}
    assert_matches(model_folder(), sequences(30, *[2] * 20), updates=1, worker=WithinBudget, rl=rl)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


class BoundedLogits(Probe):
    def backward(self, role, micro_batches, *args):
        with LargestTensor() as largest:
            terms = super().backward(role, micro_batches, *args)
        weights = 50_000 * 32 * 2  # the gradient buffer holds both embeddings
        assert CHUNK_LOGITS < weights <= largest.elements <= 1.1 * weights
        return terms


@pytest.mark.parametrize("lengths", [(2000, [8]), (8, [1000])], ids=["long-prompt", "long-response"])
def test_logits_exist_for_one_chunk_of_loss_tokens(lengths):
    folder = model_folder(vocab_size=50_000, num_hidden_layers=1)
    limits = {"rl": {"max_prompt_length": 2001}, "sampling": {"max_tokens": 1000}}
    assert_matches(folder, [lengths], updates=1, worker=BoundedLogits, **limits)


def test_unscored_tokens_and_samples_change_nothing():
    """Targets exist for scored tokens only, so there is no masked value that could become a NaN."""
    clean = ragged_batch([(3, [4, 6])], VOCAB)
    longer = replace(clean[1], response=np.append(clean[1].response, [7, 7]), scored=np.arange(8) < 6)
    unscored = replace(clean[0], scored=np.zeros(4, bool))
    loss = partial(policy_loss, rl=RLConfig(policy_loss="gspo", entropy_coeff=0.1), kl_coef=0.1)
    results = []
    with running_actor(make_config(model_folder(), cp=2, micro_batch_size=1)) as actor:
        for batch in (clean, [clean[0], unscored, longer]):
            targets = {"old_log_prob": -4.5, "ref_log_prob": -5, "sampler_log_prob": -4, "advantage": 1}
            terms = actor.backward(weighted([s.with_targets(**targets) for s in batch], False), loss)
            terms = {name: value for name, value in terms.items() if not name.startswith("tokens/")}
            results.append((terms, actor.group.call_all("gradients", "actor")[0]))
    assert results[1][0] == pytest.approx(results[0][0], rel=1e-5)
    for name, gradient in results[0][1].items():
        assert np.linalg.norm(results[1][1][name] - gradient) < 1e-4 * np.linalg.norm(gradient)
