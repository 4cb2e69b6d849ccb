"""Seeded properties of episodes in a forest: what each output sees, what is shared, and what it costs."""

import math
import pickle
from dataclasses import replace

import numpy as np
import pytest

from mindspeed_rl_port.packing.layout import NONE, Layout
from mindspeed_rl_port.packing.planner import OverBudgetError, Planner
from mindspeed_rl_port.packing.sample import Sample
from mindspeed_rl_port.packing.sharing import MOST_ANCESTORS, with_sharing
from mindspeed_rl_port.packing.stream import build_stream
from mindspeed_rl_port.verify.forest import forest_batch
from tests.support.episodes import draw_episodes, samples_of


def lineage(stream, segment):
    return [] if segment == NONE else [*lineage(stream, stream.parents[segment]), segment]


def depth(stream):
    return max(len(lineage(stream, segment)) for segment in range(len(stream.lengths))) - 1


def pasts(stream):
    """For each output, the places in the stream that its token sees, itself included."""
    segments = np.repeat(np.arange(len(stream.lengths)), stream.lengths)
    return [
        np.flatnonzero(np.isin(segments[: place + 1], lineage(stream, segments[place])))
        for place in stream.outputs
    ]


def assert_trains_each_token_in_its_context(stream, episodes):
    sampled = [
        ([*context, *ids[:place]], token)
        for _, turns in episodes
        for context, ids in turns
        for place, token in enumerate(ids)
    ]
    found = [(stream.tokens[past].tolist(), stream.labels[past[-1]]) for past in pasts(stream)]
    assert found == sampled
    assert set(np.flatnonzero(stream.labels != NONE)) == set(stream.outputs)
    positions = Layout(stream.lengths, stream.parents).positions
    assert positions[stream.outputs].tolist() == [len(context) - 1 for context, _ in sampled]


def distinct_positions(episodes):
    """The edges of a plain trie."""
    nodes = {}
    for context, ids in (turn for _, turns in episodes for turn in turns):
        node = ("root", context[0])
        for token in [*context[1:].tolist(), *ids.tolist()]:
            node = nodes.setdefault((node, token), len(nodes))
    return len(nodes)


def planned_tokens(samples, ranks=1, **limits):
    plan = Planner(ranks, **limits).plan(samples)
    return [[build_stream([samples[i] for i in batch], True).num_real for batch in own] for own in plan]


def conversation(rng, prompt, turns, thinking=0, answer=40, reply=20):
    """Later contexts drop what the policy thought before each answer."""
    found, context = [], prompt
    for _ in range(turns):
        ids = rng.integers(0, 50_000, thinking + answer)
        found.append((context, ids))
        context = np.concatenate([context, ids[thinking:], rng.integers(0, 50_000, reply)])
    return found


def agents(systems, groups, size, turns, **lengths):
    rng = np.random.default_rng(0)
    starts = rng.integers(0, 50_000, (systems, 1000))
    prompts = [np.append(starts[group % systems], rng.integers(0, 50_000, 30)) for group in range(groups)]
    return [(g, conversation(rng, prompts[g], turns, **lengths)) for g in range(groups) for _ in range(size)]


@pytest.mark.parametrize("vocab_size", [1, 2, 1000])
def test_each_sampled_token_is_trained_once_in_its_own_context(vocab_size):
    for seed in range(60):
        rng = np.random.default_rng([vocab_size, seed])
        episodes = draw_episodes(rng, vocab_size, rng.integers(1, 5))
        samples = with_sharing(samples_of(episodes)) if seed % 4 else samples_of(episodes)
        chosen = rng.permutation(len(samples))[: rng.integers(len(samples)) + 1]  # any make a micro-batch
        stream = build_stream(pickle.loads(pickle.dumps([samples[i] for i in chosen])), seed % 3 > 0)
        assert_trains_each_token_in_its_context(stream, [episodes[i] for i in chosen])
        assert [s.num_scored for s in samples] == [sum(len(ids) for _, ids in turns) for _, turns in episodes]
        assert 1 not in np.bincount(stream.parents[stream.parents != NONE]), "a call for an only child"


def test_tokens_are_shared_only_as_far_as_their_inputs_agree():
    for seed in range(30):
        rng = np.random.default_rng(seed)
        samples = []
        for sample in samples_of(draw_episodes(rng, 2, 3)):
            routes = np.zeros((sample.length - 1, 2), np.int16)
            routes[rng.integers(len(routes)), 1] = rng.integers(2)
            samples.append(replace(sample, inputs={"routes": routes, "real": np.ones(len(routes), bool)}))
        shared, apart = build_stream(with_sharing(samples), True), build_stream(samples, True)
        for ours, plain in zip(pasts(shared), pasts(apart), strict=True):
            assert np.array_equal(shared.inputs["routes"][ours], apart.inputs["routes"][plain])

    sample = Sample(0, np.array([1, 2, 3]), np.array([7]))
    routed = [replace(sample, inputs={"routes": np.array([4, 4, last])}) for last in (5, 6)]
    assert build_stream(with_sharing(routed), True).inputs["routes"].tolist() == [4, 4, 5, 6]


def test_a_group_number_alone_shares_nothing():
    samples = [Sample(0, np.array(prompt), np.array([7, 8])) for prompt in ([1, 2], [3, 4])]
    assert build_stream(with_sharing(samples), True).tokens.tolist() == [1, 2, 7, 3, 4, 7]


def test_segments_of_two_batches_do_not_mix():
    twins = ([Sample(0, np.arange(first, first + 9), np.array([n])) for n in (1, 2)] for first in (0, 1))
    with pytest.raises(AssertionError, match="another batch"):
        build_stream([sample for twin in twins for sample in with_sharing(twin)], True)


def test_without_sharing_each_branch_is_a_row_of_its_own():
    samples = samples_of(agents(1, 1, 1, turns=3, thinking=5) + agents(1, 1, 1, turns=3))
    stream = build_stream(samples, remove_padding=False)
    rows = [1075, 1135, 1195, 1190]
    assert stream.lengths.tolist() == [row - 1 for row in rows] + [1195 - row for row in rows]
    assert (stream.parents == NONE).all()


@pytest.mark.parametrize(("thinking", "levels"), [(0, 2), (100, 6)], ids=["continued", "forked"])
def test_each_long_prefix_is_computed_once(thinking, levels):
    episodes = agents(1, groups=2, size=8, turns=6, thinking=thinking)
    stream = build_stream(with_sharing(samples_of(episodes)), True)
    assert depth(stream) >= levels
    assert stream.num_real <= 1.001 * distinct_positions(episodes)


@pytest.mark.parametrize(("common", "answer", "levels"), [(3, 5, 1), (30, 5, 2), (30, 500, 1)])
def test_a_prefix_that_saves_less_than_it_costs_is_repeated(common, answer, levels):
    rng = np.random.default_rng(0)
    prompts = [np.append(np.arange(common), [100 + group, 7, 7]) for group in range(4)]
    samples = [Sample(g, prompts[g], rng.integers(0, 50_000, answer)) for g in range(4) for _ in range(4)]
    assert depth(build_stream(with_sharing(samples), True)) == levels


def test_the_depth_is_bounded():
    rng = np.random.default_rng(0)
    long_episode = [(0, conversation(rng, np.arange(50), turns=40, thinking=3, answer=5, reply=30))]
    nested_prompts = [(n, [(np.arange(1, n + 2), np.array([0]))]) for n in range(100)]
    for episodes in (long_episode, nested_prompts):
        samples = samples_of(episodes)
        stream = build_stream(with_sharing(samples), True)
        assert 4 <= depth(stream) <= MOST_ANCESTORS
        assert stream.num_real < build_stream(samples, True).num_real / 5
        assert_trains_each_token_in_its_context(stream, episodes)


def test_the_forest_that_verify_runs_has_three_ancestors_and_scores_a_token_twice():
    stream = build_stream(with_sharing(forest_batch(101, first_group=5)), True)
    assert depth(stream) == 3 and len(set(stream.outputs)) < len(stream.outputs)


@pytest.mark.parametrize("thinking", [0, 100], ids=["continued", "forked"])
def test_an_episodes_history_travels_once(thinking):
    ((_, turns),) = agents(1, 1, 1, turns=6, thinking=thinking)
    once = len(turns[-1][0]) + (6 * (thinking + 40) if thinking else 40)  # a rewritten answer is new
    assert len(pickle.dumps(Sample.of_turns(0, turns))) < once * 9 + 1000  # an id and a mark for each


@pytest.mark.parametrize("ranks", [1, 2, 5, 61])
def test_a_plan_of_episodes_keeps_to_the_smallest_budget_that_it_accepts(ranks):
    for seed in range(25):
        rng = np.random.default_rng([ranks, seed])
        pairs, padded = rng.random(2) < 0.3
        episodes = draw_episodes(
            rng, rng.choice([2, 1000]), rng.integers(1, 30), group_size=2 if pairs else None
        )
        samples = with_sharing(samples_of(episodes))
        longest = max(len(context) + len(ids) for _, turns in episodes for context, ids in turns)
        planner = Planner(ranks, 1, rng.choice([2, 7, math.inf]), longest * padded, whole_groups=pairs)
        with pytest.raises(OverBudgetError) as refusal:
            planner.plan(samples)
        planner = replace(planner, max_tokens=refusal.value.tokens * rng.choice([1, 1, 3]))
        plan = planner.plan(samples)
        assert plan == planner.plan(with_sharing(samples_of(episodes)))
        batches = [batch for own in plan for batch in own]
        assert sorted(index for batch in batches for index in batch) == list(range(len(samples)))
        for batch in batches:
            stream = build_stream([samples[index] for index in batch], not padded)
            assert len(stream.tokens) <= planner.max_tokens and len(batch) <= planner.max_rows
            assert not pairs or all(index ^ 1 in batch for index in batch)


def test_a_budget_counts_each_shared_prefix_once():
    episodes = agents(1, groups=3, size=4, turns=3, thinking=50)
    samples, distinct = with_sharing(samples_of(episodes)), distinct_positions(episodes)
    assert planned_tokens(samples, max_tokens=distinct + 1) == [[distinct]]
    assert len(planned_tokens(samples, max_tokens=distinct)[0]) == 2


@pytest.mark.parametrize(("ranks", "limits"), [(4, {}), (1, {"max_tokens": 3000})], ids=["ranks", "budget"])
def test_rows_with_one_system_prompt_stay_together(ranks, limits):
    """As in SFT: no groups, and four system prompts in turn."""
    episodes = agents(systems=4, groups=80, size=1, turns=1)
    tokens = planned_tokens(with_sharing(samples_of(episodes)), ranks, **limits)
    assert np.ravel(tokens).tolist() == [1000 - 1 + 20 * 70] * 4


def test_one_tree_is_spread_evenly_over_ranks_and_a_pipelines_rounds():
    samples = with_sharing(samples_of(agents(1, groups=64, size=4, turns=2)))
    tokens = np.array(planned_tokens(samples, ranks=4, count_multiple=2, attention_span=5000))
    assert tokens.shape == (4, 2) and tokens.max() < 1.1 * tokens.mean()
    assert tokens.sum() <= 8 * 1000 + (64 + 8) * 30 + 256 * 100  # few groups are cut
