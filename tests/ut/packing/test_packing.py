"""Seeded properties of the planner, the stream and the layout."""

import math

import numpy as np
import pytest

from mindspeed_rl_port.packing.layout import NONE, Layout, ranges
from mindspeed_rl_port.packing.planner import Planner
from mindspeed_rl_port.packing.sample import Sample
from mindspeed_rl_port.packing.sharing import with_sharing
from mindspeed_rl_port.packing.stream import build_stream
from mindspeed_rl_port.packing.window import window_blocks
from tests.support.episodes import draw_episodes, samples_of

RANKS = (1, 2, 3, 8, 61, 1024)


def draw_samples(rng, groups, longest=40, group_size=None):
    """No token id appears twice, except in a group's prompt."""
    used = 0

    def fresh():
        nonlocal used
        length = rng.choice([1, 2, longest, rng.integers(1, longest + 1)])
        used += length
        return np.arange(used - length, used)

    prompts = [fresh() for _ in range(groups)]
    return [
        Sample(group, prompt, fresh())
        for group, prompt in enumerate(prompts)
        for _ in range(group_size or rng.integers(1, 7))
    ]


def sometimes_shared(rng, samples):
    return with_sharing(samples) if rng.random() < 0.7 else samples


@pytest.mark.parametrize("ranks", RANKS)
def test_a_plan_holds_each_sample_once_within_the_limits(ranks):
    for seed in range(4 if ranks > 100 else 40):
        rng = np.random.default_rng([ranks, seed])
        pairs = bool(rng.integers(2))
        samples = draw_samples(rng, rng.integers(1, 2 * ranks + 20), group_size=2 if pairs else None)
        samples = sometimes_shared(rng, samples)
        planner = Planner(
            ranks,
            max_tokens=rng.choice([80, 81, 200, math.inf]) * (1 + pairs),
            max_rows=rng.choice([1, 2, 5, math.inf]) * (1 + pairs),
            count_multiple=int(rng.choice([1, 2, 4])),
            whole_groups=pairs,
            attention_span=rng.choice([10, math.inf]),
        )
        plan = planner.plan(samples)
        (count,) = {len(batches) for batches in plan}
        assert len(plan) == ranks and count > 0 and count % planner.count_multiple == 0
        batches = [batch for own in plan for batch in own]
        assert sorted(index for batch in batches for index in batch) == list(range(len(samples)))
        for batch in filter(None, batches):
            stream = build_stream([samples[index] for index in batch], remove_padding=True)
            assert stream.num_real <= planner.max_tokens and len(batch) <= planner.max_rows
            assert not pairs or all(index ^ 1 in batch for index in batch)


@pytest.mark.parametrize(("lengths", "ranks", "count"), [([5] * 4, 1, 4), ([8] * 5, 2, 3)])
def test_the_budget_is_never_traded_for_fewer_micro_batches(lengths, ranks, count):
    samples = [Sample(group, np.zeros(1), np.zeros(length - 1)) for group, length in enumerate(lengths)]
    plan = Planner(ranks, max_tokens=8).plan(samples)
    assert [len(batches) for batches in plan] == [count] * ranks
    assert max(len(batch) for batches in plan for batch in batches) == 1


def test_ranks_are_balanced_by_work_not_by_tokens():
    lengths = [4000, *[100] * 120]  # with attention, the long one costs more than all the others
    samples = [Sample(group, np.zeros(1), np.zeros(length - 1)) for group, length in enumerate(lengths)]
    plan = Planner(2, attention_span=900).plan(samples)
    assert sorted(len(batches[0]) for batches in plan) == [1, 120]


@pytest.mark.parametrize(("ring", "ulysses"), [(1, 1), (2, 1), (3, 1), (1, 3), (4, 2), (64, 16), (1024, 1)])
def test_splitting_then_gathering_is_the_identity(ring, ulysses):
    for seed in range(2 if ring > 50 else 30):
        rng = np.random.default_rng([ring, seed])
        samples = draw_samples(rng, rng.integers(1, 5), longest=rng.choice([3, 40, 3000]))
        stream = build_stream(sometimes_shared(rng, samples), remove_padding=bool(rng.integers(2)))
        layout = Layout(stream.lengths, stream.parents, ring, ulysses, tensor_size=int(rng.choice([1, 2, 8])))
        sources = np.stack([layout.sources(rank) for rank in range(ring * ulysses)])
        assert sources.shape[1] == layout.rows_per_rank > 0 and layout.rows_per_rank % layout.tensor_size == 0
        assert np.array_equal(np.sort(sources[sources != NONE]), np.arange(len(stream.tokens)))
        assert np.ptp((sources != NONE).reshape(ring, -1).sum(1)) <= 1

        assert np.array_equal(np.sort(stream.outputs), np.flatnonzero(stream.labels != NONE))
        expected = {
            "labels": [sample.response for sample in samples],
            "inputs": [np.append(sample.prompt[-1], sample.response[:-1]) for sample in samples],
            "positions": [np.arange(len(sample.prompt) - 1, sample.length - 1) for sample in samples],
        }
        for ours, plain in zip(
            (stream.labels, stream.tokens, layout.positions), expected.values(), strict=True
        ):
            assert np.array_equal(ours[stream.outputs], np.concatenate(plain))


@pytest.mark.parametrize("ring", [1, 2, 3, 4, 8, 32])
def test_blocks_show_each_token_its_own_past_exactly_once(ring):
    for seed in range(2 if ring > 8 else 20):
        rng = np.random.default_rng([ring, seed])
        samples = samples_of(draw_episodes(rng, 50, rng.integers(1, 4), longest=rng.choice([3, 12, 40])))
        stream = build_stream(sometimes_shared(rng, samples), remove_padding=True)
        sees = np.eye(len(stream.parents), dtype=bool)  # [segment, itself or an ancestor]
        for child in np.flatnonzero(stream.parents != NONE):
            sees[child] |= sees[stream.parents[child]]
        layout = Layout(stream.lengths, stream.parents, ring)
        sources = [layout.sources(rank) for rank in range(ring)]
        seen = np.zeros((len(stream.tokens),) * 2, int)
        for query_rank, key_rank in np.ndindex(ring, ring):
            calls = layout.blocks(query_rank, key_rank)
            assert len(calls) <= sees.sum(1).max()
            for call in calls:
                rows = ranges(call.query_starts, call.query_lengths)
                assert len(set(rows)) == len(rows)
                runs = (call.query_starts, call.query_lengths, call.key_starts, call.key_lengths)
                for first_query, queries, first_key, keys in zip(*runs, strict=True):
                    block = np.ix_(
                        sources[query_rank][first_query:][:queries], sources[key_rank][first_key:][:keys]
                    )
                    seen[block] += np.tri(queries, keys, dtype=int) if call.causal else 1
        segment = np.repeat(np.arange(len(stream.lengths)), stream.lengths)
        assert np.array_equal(seen, np.tril(sees[np.ix_(segment, segment)]))


@pytest.mark.parametrize("ring", [1, 2, 3, 8])
def test_under_a_window_a_rank_reads_and_fetches_only_what_its_tokens_see(ring):
    for seed in range(20):
        rng = np.random.default_rng([ring, seed])
        samples = samples_of(draw_episodes(rng, 50, rng.integers(1, 4), longest=rng.choice([3, 12, 40])))
        stream = build_stream(sometimes_shared(rng, samples), remove_padding=bool(rng.integers(2)))
        window, layout = int(rng.choice([1, 2, 5, 30])), Layout(stream.lengths, stream.parents, ring)
        branches = []  # each segment's tokens, after those of its ancestors
        tokens = np.split(np.arange(len(stream.tokens)), np.cumsum(stream.lengths)[:-1])
        for own, parent in zip(tokens, stream.parents, strict=True):
            branches.append([*(branches[parent] if parent != NONE else ()), *own])
        sees = {token: branch[: at + 1][-window:] for branch in branches for at, token in enumerate(branch)}
        sources = [layout.sources(rank) for rank in range(ring)]
        by_rank = [window_blocks(layout, window, rank) for rank in range(ring)]
        for rank, blocks in enumerate(by_rank):
            halo = [sources[peer][by_rank[peer].sent[rank]] for peer in range(ring)]
            assert list(map(len, halo)) == blocks.received
            keys = np.concatenate([sources[rank], *halo])[blocks.keys]
            queries, ends = sources[rank][sources[rank] != NONE], np.cumsum(blocks.key_lengths)
            own_keys = ranges(ends - blocks.query_lengths, blocks.query_lengths)
            firsts = np.repeat(ends - blocks.key_lengths, blocks.query_lengths)
            for query, own, first in zip(queries, own_keys, firsts, strict=True):
                assert keys[first : own + 1][-window:].tolist() == sees[query]
            needed = {key for query in queries for key in sees[query]}
            assert sorted(np.concatenate(halo)) == sorted(needed - set(queries))
            assert (blocks.key_lengths - blocks.query_lengths < window).all()


def test_a_layout_refuses_a_child_that_is_apart_from_its_parent():
    with pytest.raises(AssertionError, match="descendants follow"):
        Layout(np.array([3, 2, 2]), np.array([NONE, NONE, 0])).blocks(0, 0)
