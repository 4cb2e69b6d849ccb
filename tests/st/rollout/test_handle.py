"""The handle on both back ends, against plain transformers under each token's own weights."""

import numpy as np
import pytest
import torch

from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.families import shape_of
from mindspeed_rl_port.memory.rollout import sampler_memory
from mindspeed_rl_port.packing.sample import Sample
from mindspeed_rl_port.rollout.backend import DECODING_STEPS
from mindspeed_rl_port.rollout.handle import complete
from mindspeed_rl_port.rollout.turns import Request
from tests.support.sampling import (
    OnStandIn,
    assert_episodes_are_exact,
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
LONG = {"max_prompt_length": 200}


def started(backend, family="qwen2", keys=(), sampling=(), worker=Probe, kl_coef=0, rl=(), **layout):
    sampling = {"max_tokens": 40, "temperature": 0.7, **dict(sampling)}
    settings = {"backend": backend, "sampling_config": sampling, **dict(keys)}
    sections, rl = {"generate_config": settings}, {"init_kl_coef": kl_coef, **dict(rl)}
    config = make_config(model_folder(family), rl=rl, sections=sections, **layout)
    return running_actor(config, OnStandIn if backend == "vllm" else worker)


@pytest.mark.parametrize(
    ("backend", "family", "keys", "ranks"),
    [
        ("builtin", "qwen2", {}, 2),
        ("builtin", "deepseek_v3", {"max_num_batched_tokens": 40}, 1),
        pytest.param(
            "builtin", "qwen3_5_moe_text", {"max_num_batched_tokens": 40}, 1, marks=pytest.mark.slow
        ),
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

        def counted(ids, positions, attend, *others):
            output = hidden(ids, positions, attend, *others)
            held = sum(x.nbytes for layer in attend.func.__self__._layers.values() for x in layer)
            held += self.history_bytes()
            self._passes.append((attend.func.__name__, ids.numel(), held))
            return output

        self.sampler._model.hidden = counted

    def passes(self, kind):
        return [tokens for name, tokens, _ in self._passes if name == kind]

    def cache_peak(self):
        return max(held for *_, held in self._passes)

    def take_prefilled(self):
        tokens, self._passes = sum(self.passes("prefill")), []
        return tokens

    def history_bytes(self):
        pieces = self.sampler._batch._history._pieces.values()
        return sum(x.untyped_storage().nbytes() for piece in pieces for x in piece.tensors)

    def planned_cache(self):
        memory = sampler_memory(self.sampler._config, shape_of(self.sampler._source.config.to_dict()))
        return memory.samples * memory.sample_cache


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


@pytest.mark.parametrize(
    ("backend", "family", "keys", "ranks"),
    [
        ("builtin", "qwen2", {}, 2),
        ("builtin", "qwen3_moe", {"max_num_seqs": 2}, 1),  # the history overflows
        ("builtin", "deepseek_v3", {"max_num_batched_tokens": 40}, 1),
        ("builtin", "qwen3_5_text", {"max_num_batched_tokens": 40}, 1),
        ("builtin", "gpt_oss", {"max_num_batched_tokens": 40}, 1),
        pytest.param("builtin", "mistral", {"max_num_seqs": 2}, 1, marks=pytest.mark.slow),
        pytest.param("builtin", "qwen3_next", {"max_num_seqs": 2}, 1, marks=pytest.mark.slow),
        pytest.param("vllm", "qwen3_5_moe_text", {TP: 2}, 2, marks=pytest.mark.slow),
        ("vllm", "qwen2", {TP: 2, "max_num_seqs": 4}, 2),
        ("vllm", "qwen3_moe", {EP: 2}, 2),
    ],
)
def test_every_turn_of_an_episode_follows_transformers(backend, family, keys, ranks):
    with started(backend, family, keys, rl=LONG, dp=ranks) as actor:
        turns = assert_episodes_are_exact(actor)
    for request, turn, plain in turns if backend == "builtin" else ():
        uniforms = 1 - np.random.default_rng(request.seed).random(len(turn.ids), np.float32)
        drawn = torch.searchsorted(plain.double().exp().cumsum(1), torch.tensor(uniforms)[:, None])
        assert drawn[:, 0].tolist() == turn.ids.tolist()


def turns_of(rollout, contexts):
    """Takes pairs of an episode and a context. Returns each context with its 10 sampled tokens."""
    requests = [Request(ids, seed, max_tokens=10, episode=e) for seed, (e, ids) in enumerate(contexts)]
    return [np.append(turn.context, turn.ids) for turn in complete(rollout, requests)]


def test_only_what_is_new_in_a_turn_is_computed():
    """A group's prompt costs one token whenever it returns to a slot. A turn's last token has yet to run."""
    system, result = np.arange(3, 53), np.arange(60, 65)
    with started("builtin", worker=CountsPasses, rl=LONG) as actor:
        rollout = loaded(actor)

        def prefilled():
            return actor.group.call_all("take_prefilled")[0]

        first = turns_of(rollout, [(e, np.append(system, [70 + e // 2] * 4)) for e in range(6)])
        assert prefilled() == 50 + 3 * 4  # three groups, with one system prompt

        second = turns_of(rollout, [(e, np.append(ids, result)) for e, ids in enumerate(first)])
        assert prefilled() == 3 + 6 * (1 + 5)

        turns_of(rollout, [(0, np.append(second[0][:58], result))])  # a fork within the first reply
        assert prefilled() == 1 + 5

        turns_of(rollout, [(0, np.concatenate([second[0], system[:40], [end] * 3])) for end in (80, 81, 82)])
        assert prefilled() == 1 + (1 + 40) + 3 * 3  # parallel turns, on the branch that the fork left

        held = actor.group.call_all("history_bytes")[0]
        for episode in range(5):
            rollout.drop(episode)
        (last,) = turns_of(rollout, [(5, np.append(second[5], result))])
        assert prefilled() == 1 + (1 + 5) and actor.group.call_all("history_bytes")[0] < held / 2

        rollout.load(actor.weights(), 1)
        turns_of(rollout, [(5, last)])
        assert prefilled() == len(last)


def test_a_delta_net_goes_on_from_the_end_of_an_episodes_last_turn():
    """Its state cannot be taken back, so a fork starts from the prompt, and a prompt from nothing."""
    prompt, result = np.arange(3, 53), np.arange(60, 65)
    with started("builtin", "qwen3_5_text", worker=CountsPasses, rl=LONG) as actor:
        rollout = loaded(actor)
        first = turns_of(rollout, [(episode, prompt) for episode in range(3)])
        second = turns_of(rollout, [(e, np.append(ids, result)) for e, ids in enumerate(first)])
        turns_of(rollout, [(0, np.append(second[0][:70], result))])
        assert actor.group.call_all("passes", "prefill") == [[50, 50 + 3 * (1 + 5), 50 + 20 + 5]]


def test_histories_are_evicted_to_stay_within_the_plan():
    rl = LONG | {"agent": "never_opened.py:agent", "max_total_response_length": 40}
    with started("builtin", keys={"max_num_seqs": 2}, worker=CountsPasses, rl=rl) as actor:
        rollout, random = loaded(actor), np.random.default_rng(0)
        contexts = turns_of(rollout, [(e, random.integers(3, 90, 180)) for e in range(8)])
        turns_of(rollout, enumerate(contexts))
        (planned,), (peak,) = actor.group.call_all("planned_cache"), actor.group.call_all("cache_peak")
        assert planned / 2 < peak <= planned
        # The last two were still there, and went first.
        assert actor.group.call_all("take_prefilled") == [8 * 180 + 2 * 2 + 6 * 190]


def test_a_withdrawn_request_gives_up_its_row():
    with started("builtin", keys={"max_num_seqs": 1}, worker=CountsPasses) as actor:
        rollout = loaded(actor)
        running, waiting, _ = (rollout.submit(Request(CONTEXT, seed, episode=seed)) for seed in range(3))
        last = rollout.submit(Request(CONTEXT, 3, max_tokens=5))
        assert rollout.step() == {}
        rollout.withdraw(running)
        rollout.withdraw(waiting)
        rollout.drop(2)
        assert list(rollout.step()) == [last]
        assert len(actor.group.call_all("passes", "decode")[0]) == (DECODING_STEPS - 1) + (5 - 1)


def test_on_vllm_all_peers_abort_together_and_the_round_outlasts_a_wait_for_tools():
    with started("vllm", keys={TP: 2}, kl_coef=0.1, dp=2) as actor:
        rollout = loaded(actor)
        given_up, _, kept = (rollout.submit(Request(CONTEXT + e, 1, episode=e)) for e in range(3))
        rollout.step()
        rollout.withdraw(given_up)
        rollout.drop(1)
        rollout.step()
        assert actor.group.call_all("engine_field", "llm_engine.unfinished") == [{str(kept)}] * 2
        assert list(rollout.step()) == [kept] and rollout.step() == {}
        assert not any(actor.group.call_all("engine_field", "asleep"))
        rollout.cancel()
        assert all(actor.group.call_all("engine_field", "asleep"))
