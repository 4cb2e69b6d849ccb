"""The handle on both back ends, against plain transformers under each token's own weights."""

import numpy as np
import pytest
import torch

from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.packing.sample import Sample
from mindspeed_rl_port.rollout.backend import DECODING_STEPS
from mindspeed_rl_port.rollout.handle import complete
from mindspeed_rl_port.rollout.turns import Request
from tests.support.sampling import (
    OnStandIn,
    assert_partial_responses_are_exact,
    large_update,
    loaded,
    plain_policy,
    ragged_requests,
)
from tests.support.tiny import Probe, make_config, model_folder, running_actor

TP, EP = "infer_tensor_parallel_size", "infer_expert_parallel_size"
BACKENDS = ["builtin", "vllm"]
CONTEXT, STOPS = np.arange(20, 29), [7, 31, 60]


def started(backend, family="qwen2", keys=(), sampling=(), worker=Probe, kl_coef=0, **layout):
    sampling = {"max_tokens": 40, "temperature": 0.7, **dict(sampling)}
    settings = {"backend": backend, "sampling_config": sampling, **dict(keys)}
    sections, rl = {"generate_config": settings}, {"init_kl_coef": kl_coef}
    config = make_config(model_folder(family), rl=rl, sections=sections, **layout)
    return running_actor(config, OnStandIn if backend == "vllm" else worker)


@pytest.mark.parametrize(
    ("backend", "family", "keys", "ranks"),
    [
        ("builtin", "qwen2", {}, 2),
        ("builtin", "deepseek_v3", {"max_num_batched_tokens": 40}, 1),
        ("vllm", "qwen2", {TP: 2}, 2),
        ("vllm", "qwen3_moe", {EP: 2}, 2),
    ],
)
def test_each_token_has_the_log_prob_of_its_own_version(backend, family, keys, ranks):
    with started(backend, family, keys | {"max_num_seqs": 4}, dp=ranks) as actor:
        assert_partial_responses_are_exact(actor)


def test_a_token_is_its_seeds_own_draw_however_the_response_was_interrupted():
    """The answers outgrow the cache's first length, and a longer context arrives among them."""
    with started("builtin", keys={"max_num_seqs": 5}, sampling={"max_tokens": 80}) as actor:
        rollout, plain = loaded(actor, STOPS[:1]), plain_policy(actor)
        requests = [*ragged_requests(longest=80), Request(np.arange(3, 60), 2**64 - 1)]
        tickets, turns = list(map(rollout.submit, requests[:-1])), {}
        for number in range(100):
            turns |= rollout.step()
            if number == 1:
                tickets.append(rollout.submit(requests[-1]))
            if number in (0, 7):
                rollout.pause()
    assert max(len(turn.ids) for turn in turns.values()) > 64
    for ticket, request in zip(tickets, requests, strict=True):
        ids = turns[ticket].ids
        uniforms = 1 - np.random.default_rng(request.seed).random(80, np.float32)[: len(ids)]
        mass = plain(request.context, ids).double().exp().cumsum(1)
        assert torch.searchsorted(mass, torch.tensor(uniforms)[:, None])[:, 0].tolist() == ids.tolist()


def test_on_vllm_a_paused_response_does_not_meet_its_first_noise_again():
    with started("vllm", sampling={"temperature": 1e4}) as actor:  # the noise alone decides
        rollout = loaded(actor)
        rollout.submit(Request(CONTEXT, 1, max_tokens=2 * DECODING_STEPS))
        assert rollout.step() == {}
        rollout.pause()
        (turn,) = rollout.step().values()
    assert (turn.ids[:DECODING_STEPS] == turn.ids[DECODING_STEPS:]).mean() < 0.3


@pytest.mark.parametrize("backend", BACKENDS)
def test_lengths_and_finish_reasons_with_ignore_eos(backend):
    with started(backend, keys={"max_model_len": 70}, sampling={"ignore_eos": True}) as actor:
        (whole,) = complete(loaded(actor), [Request(CONTEXT, 1)])
        rollout = loaded(actor, [int(whole.ids[2])])
        limits = [(CONTEXT, 3), (CONTEXT, 4), (CONTEXT, 99), (np.arange(3, 53), None)]
        turns = complete(rollout, [Request(context, 1, max_tokens=most) for context, most in limits])
        assert [len(turn.ids) for turn in turns] == [3, 4, 40, 20]
        assert [turn.finish_reason for turn in turns[:3]] == ["stop", "length", "length"]
        with pytest.raises(UserError, match="context of 70 tokens leaves no room"):
            complete(rollout, [Request(np.arange(70), 1)])


@pytest.mark.parametrize("backend", BACKENDS)
def test_cancelled_requests_never_come_back_and_lost_weights_are_not_replaced_silently(backend):
    with started(backend) as actor:
        rollout = loaded(actor)
        (expected,) = complete(rollout, [Request(CONTEXT, 1)])
        for sleeps in (False, True):
            rollout.submit(Request(CONTEXT, 2))
            assert rollout.step() == {} and rollout.unfinished == 1
            if sleeps:
                actor.infer([Sample(0, CONTEXT, CONTEXT)])
            rollout.cancel()
            assert rollout.unfinished == 0 and rollout.step() == {}
            assert complete(rollout, [Request(CONTEXT, 1)])[0].ids.tolist() == expected.ids.tolist()
        large_update(actor)
        with pytest.raises(Exception, match="the weights that the sampler had are gone"):
            complete(rollout, [Request(CONTEXT, 1)])


class CountsPasses(Probe):
    """Notes the shape of each pass of the built-in sampler, and the bytes that its cache then holds."""

    def sync_sampler(self):
        super().sync_sampler()
        self._passes, hidden = [], self.sampler._model.hidden

        def counted(ids, positions, attend):
            output = hidden(ids, positions, attend)
            held = sum(x.nbytes for layer in attend.func.__self__._layers.values() for x in layer)
            self._passes.append((attend.func.__name__, ids.numel(), held))
            return output

        self.sampler._model.hidden = counted

    def passes(self, kind):
        return [tokens for name, tokens, _ in self._passes if name == kind]

    def cache_peak(self):
        return max(held for *_, held in self._passes)


def test_a_finished_row_is_replaced_at_once_and_a_prompt_is_computed_once():
    with started("builtin", keys={"max_num_seqs": 2}, worker=CountsPasses) as actor:
        lengths = [(CONTEXT, 40), *[(CONTEXT[:5].copy(), 10) for _ in range(4)]]
        complete(loaded(actor), [Request(context, 1, max_tokens=most) for context, most in lengths])
        assert actor.group.call_all("passes", "prefill") == [[9 + 5]]
        (decoded,) = actor.group.call_all("passes", "decode")
    assert (len(decoded), sum(decoded)) == (39, 39 + 4 * 9)  # the short ones ran beside the long one


def test_a_step_ends_after_a_full_pass_of_prompts():
    with started("builtin", keys={"max_num_batched_tokens": 18}, worker=CountsPasses) as actor:
        rollout = loaded(actor)
        for number in range(6):
            rollout.submit(Request(CONTEXT + number, 1))
        rollout.step()
        assert actor.group.call_all("passes", "prefill") == [[18]]


def test_the_cache_stays_within_the_plan_where_long_prompts_meet_long_answers():
    keys = {"max_num_seqs": 4, "max_model_len": 66}
    with started("builtin", keys=keys, worker=CountsPasses) as actor:
        contexts = [np.arange(length) + number for number, length in enumerate([2, 60, 3, 64, 2, 2, 60, 5])]
        turns = complete(loaded(actor), [Request(context, 1) for context in contexts])
        assert [len(turn.ids) for turn in turns] == [40, 6, 40, 2, 40, 40, 6, 40]
        token_bytes = 2 * 2 * 2 * 8 * 4  # keys and values, layers, KV heads, their size, fp32
        assert actor.group.call_all("cache_peak")[0] <= 4 * 66 * token_bytes


@pytest.mark.parametrize("has_neighbours", [False, True])
def test_the_device_is_free_after_a_pause_and_for_neighbours_once_nothing_is_unfinished(has_neighbours):
    """With a KL term the run has a reference model, which these workers do not hold."""
    with started("vllm", kl_coef=0.1 * has_neighbours) as actor:
        rollout, asleep = loaded(actor), []
        rollout.submit(Request(CONTEXT, 1))
        for call in (rollout.step, rollout.pause, rollout.step, rollout.step):
            call()
            asleep.append(bool(actor.group.call_all("engine_field", "asleep")[0]))
    assert (asleep, rollout.unfinished) == ([False, True, False, has_neighbours], 0)
