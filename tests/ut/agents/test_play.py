"""Agents over a scripted rollout, which answers the newest request first and one request a step."""

import asyncio
import sys
import threading
import time
from contextlib import ExitStack, suppress
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest

from mindspeed_rl_port.agents import user_calls
from mindspeed_rl_port.agents.chat_log import ChatLog, without_prefills
from mindspeed_rl_port.agents.dialogue import Template
from mindspeed_rl_port.agents.failures import EpisodeError, EpisodeOverError
from mindspeed_rl_port.agents.play import Player
from mindspeed_rl_port.agents.policy import Chat
from mindspeed_rl_port.agents.user_calls import UserCalls
from mindspeed_rl_port.config.schema.data import RowSettings
from mindspeed_rl_port.data.row_reader import Reading
from mindspeed_rl_port.rollout.turns import Turn
from tests.support.chat_models import load_rows, real_template, tokenizer_for
from tests.support.playing import play

TOKENIZER = tokenizer_for(real_template("qwen2_5"), eos_token="<|im_end|>")
REPLY = TOKENIZER.encode("tide<|im_end|>")


class Scripted:
    def __init__(self):
        self.requests, self.waiting, self.waiting_at_each_step, self._tickets = [], {}, [], count()

    @property
    def unfinished(self):
        return len(self.waiting)

    def submit(self, request, begun):
        self.requests.append(request)
        self.waiting[ticket := next(self._tickets)] = request
        return ticket

    def step(self, in_background):
        self.waiting_at_each_step.append(self.unfinished)
        ticket, request = self.waiting.popitem()
        zeros = np.zeros(len(REPLY), int)
        return {ticket: Turn(request.context, np.array(REPLY), zeros, zeros, "stop")}

    def withdraw(self, ticket):
        del self.waiting[ticket]

    def drop(self, episode):
        self.waiting = {ticket: r for ticket, r in self.waiting.items() if r.episode != episode}

    def cancel(self):
        assert not self.waiting


@pytest.fixture
def played(tmp_path):
    """Plays a user's agent, `agent(number, messages, policy)`, on so many rows."""
    (prompt,) = load_rows(tmp_path, TOKENIZER, [{"prompt": "When?"}], "grpo").train
    template = Template(TOKENIZER, RowSettings(), Reading(), [TOKENIZER.eos_token_id])

    def play_rows(agent, rows=1, most_tokens=999, **terms):
        async def as_users(prompt, policy):
            return await calls.call(agent, policy.seed, policy.opening, policy)

        player = Player(as_users, Chat(template, None, len(prompt.ids) + most_tokens), **terms)
        attempts, rollout = [(prompt, seed) for seed in range(rows)], Scripted()
        endings = dict(play(player, attempts, False, rollout, lambda: None, print))
        return [endings[row] for row in range(rows)], rollout

    with ExitStack() as cleanup:
        calls = cleanup.enter_context(UserCalls())
        yield play_rows


def single_turns(rollout, check_stop=lambda: None):
    attempts = [(SimpleNamespace(ids=np.array([first, 1])), 100 + first) for first in (1, 2, 3)]
    return play(Player(), attempts, True, rollout, check_stop, print)


def test_single_turns_are_all_asked_before_the_first_step_and_each_comes_back_as_it_ends():
    rollout = Scripted()
    seen = [(index, e.policy.turns[0].context[0], rollout.unfinished) for index, e in single_turns(rollout)]
    assert seen == [(2, 3, 2), (1, 2, 1), (0, 1, 0)]
    assert [(r.seed, r.greedy) for r in rollout.requests] == [(101, True), (102, True), (103, True)]
    assert rollout.waiting_at_each_step == [3, 2, 1]


def test_a_stop_ends_the_agents_quietly(caplog):
    rollout = Scripted()

    def stop_after_a_step():
        if rollout.waiting_at_each_step:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        list(single_turns(rollout, stop_after_a_step))
    assert rollout.waiting_at_each_step == [3] and not caplog.records


async def talk(number, messages, policy, turns=3):
    for _ in range(turns):
        messages += [await policy(messages), {"role": "user", "content": "So?"}]
    return 1.0


def test_each_turn_has_its_own_seed_whatever_else_is_in_the_batch(played):
    seeds = []
    for rows in (3, 1):
        (first, *_), rollout = played(talk, rows)
        assert len({request.seed for request in rollout.requests}) == 3 * rows
        assert [len(exchange.messages) for exchange in first.policy.exchanges] == [1, 3, 5]
        seeds.append([r.seed for r in rollout.requests if r.episode == first.policy.number])
    assert seeds[0] == seeds[1]


def test_each_way_to_fail_takes_only_its_own_episode(played):
    async def agent(number, messages, policy):
        await policy(messages)
        errors = {1: KeyError("odd"), 2: EpisodeError("it is down"), 3: asyncio.CancelledError()}
        if number in errors:
            raise errors[number]
        sys.exit(3) if number == 4 else await policy(messages, max_tokens=0 if number == 5 else None)
        return await policy(messages, stop="") if number == 6 else 1.0

    good, *bad = played(agent, 7)[0]
    assert (good.reward, good.cause, len(good.policy.turns)) == (1, None, 2)
    causes = [
        "KeyError: 'odd' (test_play.py",
        "it is down",
        "Cancelled",
        "SystemExit(3)",
        "max_tokens",
        "stop",
    ]
    assert all(cause in ending.cause for cause, ending in zip(causes, bad, strict=True))
    assert [ending.is_trainable for ending in bad] == [True, False, True, True, True, True]


def test_an_agent_that_hangs_fails_at_the_timeout_and_its_policy_is_then_closed(played):
    release, refused = threading.Event(), threading.Event()

    def agent(number, messages, policy):
        asyncio.run(policy(messages))
        release.wait()
        try:
            asyncio.run(policy(messages))
        except EpisodeOverError:
            refused.set()

    (ending,), rollout = played(agent, timeout=0.5)
    assert ending.cause == "the episode did not end within 0.5 s (rl_config.episode_timeout)"
    release.set()
    assert refused.wait(30) and len(rollout.requests) == 1


def test_an_async_agent_that_blocks_does_not_keep_others_from_starting(played, monkeypatch):
    monkeypatch.setattr(user_calls, "BLOCKED_SECONDS", 0.3)
    everyone = threading.Barrier(3, timeout=30)

    async def agent(number, messages, policy):
        everyone.wait()
        return await talk(number, messages, policy)

    assert [ending.reward for ending in played(agent, 3)[0]] == [1, 1, 1]


def test_agents_that_each_work_a_little_still_share_one_loop(played, monkeypatch):
    monkeypatch.setattr(user_calls, "BLOCKED_SECONDS", 1)
    loops = set()

    async def agent(number, messages, policy):
        loops.add(asyncio.get_running_loop())
        time.sleep(0.02)  # as making a client does
        return await talk(number, messages, policy, turns=1)

    played(agent, 80)
    assert len(loops) == 1


def test_a_call_that_the_agent_gives_up_or_leaves_running_is_not_a_turn(played, monkeypatch):
    def step(rollout, in_background, step=Scripted.step):
        slow = {ticket: r for ticket, r in rollout.waiting.items() if r.max_tokens == 7}
        rollout.waiting = {ticket: r for ticket, r in rollout.waiting.items() if ticket not in slow}
        finished = step(rollout, in_background) if rollout.waiting else {}
        rollout.waiting |= slow
        return finished

    async def agent(number, messages, policy):
        with suppress(TimeoutError):
            await asyncio.wait_for(policy(messages, max_tokens=7), 0.2)
        left = asyncio.ensure_future(policy(messages, max_tokens=7))
        left.add_done_callback(asyncio.Future.exception)
        await asyncio.sleep(0)
        return await talk(number, messages, policy, turns=1)

    monkeypatch.setattr(Scripted, "step", step)
    (ending,), rollout = played(agent)
    assert (ending.reward, len(ending.policy.turns), len(rollout.requests)) == (1, 1, 3)


def test_an_episode_that_runs_out_of_room_is_cut_off_and_has_not_failed(played):
    async def endless(number, messages, policy):
        await talk(number, messages, policy, turns=99)

    (ending,), rollout = played(endless, most_tokens=60)
    assert ending.cause is None and ending.policy.ran_out and len(ending.policy.turns) > 1
    assert {len(r.context) + r.max_tokens for r in rollout.requests} == {
        len(rollout.requests[0].context) + 60
    }


def test_no_more_episodes_run_at_once_than_the_limit(played):
    running, most = set(), []

    async def agent(number, messages, policy):
        running.add(number)
        await talk(number, messages, policy)
        most.append(len(running))
        running.remove(number)

    played(agent, 6, concurrency=2)
    assert (len(most), max(most)) == (6, 2)


def test_verifiers_and_logs_see_a_prefill_once(played):
    async def agent(number, messages, policy):
        await talk(number, [*messages, {"role": "assistant", "content": "High "}], policy, turns=2)

    (ending,), _ = played(agent)
    log = ChatLog(without_prefills(ending.policy.exchanges), {}, None)
    assert [message["content"] for message in log.messages] == ["When?", "High tide", "So?", "tide"]
    assert log.num_asked == 1
