"""How the handle spreads requests over ranks."""

import numpy as np
import pytest

from mindspeed_rl_port.cluster.group import WorkerGroup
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
