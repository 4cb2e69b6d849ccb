"""Agents over a scripted rollout, which answers the newest request first and one request a step."""

import asyncio
from types import SimpleNamespace

import numpy as np
import pytest

from mindspeed_rl_port.agents.policy import play, single_turn
from mindspeed_rl_port.rollout.turns import Turn


def turn_after(context):
    ids = np.array([context.sum()])
    return Turn(context, ids, np.zeros(1, np.float32), np.zeros(1, int), "stop")


class Sums:
    def __init__(self):
        self.requests, self._waiting, self.waiting_at_each_step = [], [], []

    @property
    def unfinished(self):
        return len(self._waiting)

    def submit(self, request):
        self.requests.append(request)
        self._waiting.append(len(self.requests) - 1)
        return self._waiting[-1]

    def step(self):
        self.waiting_at_each_step.append(self.unfinished)
        ticket = self._waiting.pop()
        return {ticket: turn_after(self.requests[ticket].context)}


def attempts(*firsts):
    return [(SimpleNamespace(ids=np.array([first, 1])), 100 + first) for first in firsts]


def test_single_turns_are_all_asked_before_the_first_step_and_each_comes_back_as_it_ends():
    rollout = Sums()
    played = play(single_turn, attempts(1, 2, 3), True, rollout, lambda: None)
    seen = [(index, turn.ids.tolist(), rollout.unfinished) for index, (turn,) in played]
    assert seen == [(2, [4], 2), (1, [3], 1), (0, [2], 0)]
    assert [(request.seed, request.greedy) for request in rollout.requests] == [
        (101, True),
        (102, True),
        (103, True),
    ]
    assert rollout.waiting_at_each_step == [3, 2, 1]


def test_an_agent_may_wait_for_other_things_and_each_turn_has_its_own_seed():
    async def agent(prompt, policy):
        context = prompt.ids
        for _ in range(prompt.ids[0]):
            context = np.append(context, (await policy.sample(context, max_tokens=5)).ids)
            await asyncio.sleep(0.02)

    seeds = []
    for firsts in ((3, 2), (3,)):
        rollout = Sums()
        turns = dict(play(agent, attempts(*firsts), False, rollout, lambda: None))[0]
        assert [turn.context.tolist() for turn in turns] == [[3, 1], [3, 1, 4], [3, 1, 4, 8]]
        assert len({request.seed for request in rollout.requests}) == sum(firsts)
        assert {request.max_tokens for request in rollout.requests} == {5}
        seeds.append([request.seed for request in rollout.requests if request.context[0] == 3])
    assert seeds[0] == seeds[1]  # whatever else is in the batch


def test_an_agents_error_and_a_stop_both_end_the_others_quietly(caplog):
    async def failing(prompt, policy):
        await single_turn(prompt, policy)
        raise KeyError("odd")

    with pytest.raises(KeyError, match="odd"):
        list(play(failing, attempts(1, 2, 3), False, Sums(), lambda: None))

    rollout = Sums()

    def stop_after_a_step():
        if rollout.waiting_at_each_step:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        list(play(single_turn, attempts(1, 2, 3), False, rollout, stop_after_a_step))
    assert rollout.waiting_at_each_step == [3] and not caplog.records
