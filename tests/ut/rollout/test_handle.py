"""How the handle spreads requests over ranks."""

import numpy as np
import pytest

from mindspeed_rl_port.cluster.group import WorkerGroup
from mindspeed_rl_port.rollout.backend import Progress
from mindspeed_rl_port.rollout.handle import Rollout
from mindspeed_rl_port.rollout.turns import Request


class BusyRanks(WorkerGroup):
    """They finish nothing."""

    def __init__(self, size):
        self.size = size

    def call(self, method, args_per_rank):
        self.arguments = args_per_rank
        return [{}] * self.size


def sent(rollout, ranks, letters):
    """Submits a context for each letter, and returns the letters that each rank gets in the next step."""
    for seed, letter in enumerate(letters):
        rollout.submit(Request(np.array([ord(letter)], np.int64 if seed % 2 else np.int32), seed))
    rollout.step()
    return ["".join(chr(each.request.context[0]) for each in share) for share, _ in ranks.arguments]


@pytest.mark.parametrize(
    ("letters", "shares"),
    [
        ("abcabcaa", ["aaaa", "bbcc"]),
        ("aaaaab", ["aaaaa", "b"]),
        ("aaaa", ["aa", "aa"]),
        ("aaaabbbb", ["aaa", "ab", "bbb"]),
        ("a", ["a", "", ""]),
    ],
)
def test_equal_contexts_stay_together_unless_they_are_fewer_than_the_ranks(letters, shares):
    ranks = BusyRanks(len(shares))
    assert sent(Rollout(ranks, []), ranks, letters) == shares


def test_a_later_request_joins_its_context_or_the_least_busy_rank():
    rollout = Rollout(ranks := BusyRanks(2), [])
    assert sent(rollout, ranks, "aaab") == ["aaa", "b"]
    assert sent(rollout, ranks, "ac") == ["a", "c"]
    assert sent(rollout, ranks, "") == ["", ""]


class QuickRanks(WorkerGroup):
    """They finish every request in one step, and note their calls."""

    usable = True

    def __init__(self, size):
        self.size, self.calls = size, []

    def call(self, method, args_per_rank):
        self.calls.append((method, args_per_rank))
        if method != "generate":
            return [None] * self.size
        progress = Progress()
        progress.add(1, 0.0, stops=True, is_last=True)
        return [{each.ticket: progress for each in share} for share, _ in args_per_rank]


def placed(rollout, ranks, contexts):
    """Submits a turn for each episode, and returns the episodes that each rank gets."""
    for episode, context in contexts.items():
        rollout.submit(Request(np.array(context), 0, episode=episode))
    rollout.step()
    return [[each.request.episode for each in share] for share, _ in ranks.calls[-1][1]]


def test_an_episode_stays_on_its_rank_and_a_late_one_joins_its_group():
    rollout = Rollout(ranks := QuickRanks(2), [])
    assert placed(rollout, ranks, {0: [1], 1: [1], 2: [2]}) == [[0, 1], [2]]
    assert placed(rollout, ranks, {3: [1], 4: [3]}) == [[3], [4]]  # those that wait for tools count too
    assert placed(rollout, ranks, {2: [9], 1: [9], 0: [1, 5], 4: [1]}) == [[1, 0], [2, 4]]


def test_the_round_ends_once_with_its_last_episode_and_a_drop_waits_for_the_next_step():
    rollout = Rollout(ranks := QuickRanks(1), [])
    placed(rollout, ranks, {0: [1], 1: [1]})
    rollout.drop(0)
    assert rollout.step() == {} and len(ranks.calls) == 1
    placed(rollout, ranks, {1: [1, 2]})
    assert ranks.calls[1] == ("withdraw", [(set(), {0})])
    rollout.drop(1)
    rollout.cancel()
    rollout.cancel()
    assert [method for method, _ in ranks.calls] == ["generate", "withdraw", "generate", "end_round"]
