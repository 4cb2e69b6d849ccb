"""Routes from an episode's turns to the stream, and through a checkpoint."""

from types import SimpleNamespace

import numpy as np
import pytest

from mindspeed_rl_port.packing.routes import ROUTES, Routes, as_routes, with_routes
from mindspeed_rl_port.packing.sample import Sample
from mindspeed_rl_port.packing.sharing import with_sharing
from mindspeed_rl_port.packing.stream import build_stream
from mindspeed_rl_port.run.saved_groups import (
    IN_FLIGHT,
    SavedGroup,
    SavedTurn,
    read_in_flight,
    write_in_flight,
)
from tests.support.episodes import draw_episodes


def by_prefix(context, ids):
    """Routes that follow from all the tokens so far, as a model's do."""
    sums = np.cumsum(np.append(context, ids)[:-1] + 1)
    return Routes(np.stack([sums % 251, sums % 241], axis=1).astype(np.uint8)[:, None])


def constant(value, rows):
    return Routes(np.full((rows, 1, 1), value, np.uint8))


@pytest.mark.parametrize("seed", range(20))
def test_every_branch_of_an_episode_gets_its_own_routes(seed):
    for group, turns in draw_episodes(np.random.default_rng(seed), 3, groups=3):
        latest, routed = None, []
        for context, ids in turns:
            latest = by_prefix(context, ids).after(latest)
            routed.append((np.zeros(len(ids)), latest))
        sample = with_routes(Sample.of_turns(group, turns), routed)
        branches = sample.by_branch(np.append(sample.prompt, sample.response))
        for ids, rows in zip(branches, sample.by_branch(sample.inputs[ROUTES]), strict=True):
            np.testing.assert_array_equal(rows[: len(ids) - 1], by_prefix(ids, []).own)


@pytest.mark.parametrize(
    ("versions", "expected"), [((0, 0), [2, 2, 2, 1, 2]), ((1, 0), [1, 1, 1, 1, 2])], ids=["last", "newest"]
)
def test_a_position_that_two_turns_ran_has_the_newest_routes(versions, expected):
    context = np.arange(3)
    sample = Sample.of_turns(0, [(context, np.array([7, 8])), (context, np.array([9, 9]))])
    turns = [(np.full(2, version), constant(number, 4)) for number, version in enumerate(versions, 1)]
    rows = with_routes(sample, turns).inputs[ROUTES].ravel().tolist()
    assert rows[:4] + rows[5:] == expected  # the first turn's last token is no input


def test_a_prompt_is_shared_as_far_as_its_routes_agree_in_any_order():
    chosen = np.tile([0, 1], (3, 41, 1, 1))
    chosen[1], chosen[2, 30] = [1, 0], [0, 2]
    samples = [
        Sample(0, np.arange(40), np.array([50 + n, 60]), inputs={ROUTES: as_routes(own, 4)})
        for n, own in enumerate(chosen)
    ]
    assert sorted(build_stream(with_sharing(samples), True).lengths.tolist()) == [2, 2, 9, 11, 30]


@pytest.mark.parametrize(("experts", "dtype"), [(256, np.uint8), (384, np.int16)])
def test_routes_take_the_smallest_type_that_holds_them(experts, dtype):
    routes = as_routes(np.array([[[experts - 1, 0]]]), experts)
    assert routes.dtype == dtype and routes.tolist() == [[[0, experts - 1]]]


def test_a_long_episode_holds_and_saves_each_row_once(tmp_path):
    ids, latest, turns = np.arange(4000), None, {}
    for end in range(100, 4001, 100):
        latest = by_prefix(ids[: end - 1], ids[end - 1]).after(latest)
        turns[str(end)] = SavedTurn(ids[:1], np.zeros(1), ids[:1], "stop", latest)
    assert sum(len(turn.routes.own) for turn in turns.values()) == 3999
    other = {"paused": SavedTurn(ids[:2], np.zeros(2), ids[:2], "paused")}
    other["apart"] = SavedTurn(ids[:1], np.zeros(1), ids[:1], "stop", by_prefix([9, 9], [9]))
    write_in_flight(tmp_path, [SavedGroup(0, 0, [other, turns, other])])
    assert len(np.load(tmp_path / IN_FLIGHT)["routes"]) == 3999 + 2 * 2
    for read, written in zip(read_in_flight(tmp_path)[0].attempts, [other, turns, other], strict=True):
        assert read.get("paused", SimpleNamespace(routes=None)).routes is None
        for key in written.keys() - {"paused"}:
            np.testing.assert_array_equal(read[key].routes.whole(), written[key].routes.whole())
