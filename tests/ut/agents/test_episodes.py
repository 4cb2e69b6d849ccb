"""From a user's agent to the engine's samples, through the real handle. Only the ranks are made up."""

import asyncio
import random
import threading
from collections import Counter
from contextlib import ExitStack, nullcontext, suppress
from itertools import chain, count
from types import SimpleNamespace

import numpy as np
import pytest

from mindspeed_rl_port.agents.choose import open_player
from mindspeed_rl_port.agents.episode import as_samples
from mindspeed_rl_port.agents.episodes import Episodes
from mindspeed_rl_port.agents.tools.tool import OutageError
from mindspeed_rl_port.data.row_reader import Reading
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.rollout.backend import Progress
from mindspeed_rl_port.rollout.handle import Rollout
from mindspeed_rl_port.storage.loop_state import LoopState
from tests.support.chat_models import load_rows, real_template, tokenizer_for
from tests.support.loading import data_config
from tests.support.talking_agents import user
from tests.support.tool_loop import PATIENCE_SECONDS, named

TOKENIZER = tokenizer_for(real_template("qwen3"), eos_token="<|im_end|>")
OFTEN = TOKENIZER.convert_tokens_to_ids(["<think>", "</think>", "<|im_start|>", "<|im_end|>"])


class Ranks:
    """Each token's log-prob is a serial number, under which `drawn` has all that it followed, and itself."""

    size, usable = 3, True

    def __init__(self, seed=0, finishing=0.4):
        self._draw, self._finishing, self._serials = random.Random(seed), finishing, count()
        self.running, self.drawn = [{} for _ in range(self.size)], {}

    def call(self, method, arguments):
        return [self._generate(rank, *each) for rank, each in zip(self.running, arguments, strict=True)]

    def call_all(self, method, tickets=(), episodes=()):
        for rank in self.running:
            for ticket in [ticket for ticket in rank if ticket in tickets or method == "end_round"]:
                del rank[ticket]

    def _generate(self, rank, assignments, stop_ids):
        rank |= {assignment.ticket: assignment.request for assignment in assignments}
        return {t: self._answer(rank.pop(t)) for t in list(rank) if self._draw.random() < self._finishing}

    def _answer(self, request):
        draw, progress = self._draw, Progress()
        while not progress.finished:
            token = draw.choice(OFTEN) if draw.random() < 0.3 else draw.randrange(len(TOKENIZER) + 9)
            is_last = len(progress.ids) + 1 == min(request.max_tokens, 12)
            progress.add(token, serial := next(self._serials), token == TOKENIZER.eos_token_id, is_last)
            self.drawn[serial] = (*request.context.tolist(), *progress.ids)
        return progress


@pytest.fixture
def take(tmp_path):
    """An iteration's groups, one for each row unless it is left out, with its metrics and failures."""

    def taken(agent, rows=2, ranks=None, **rl):
        rl = {"agent": named(agent), "rule_reward": False, "n_samples_per_prompt": 4} | rl
        config = data_config("rows.jsonl", rl=rl).replace(run={"global_batch_size": rows})
        written = [{"prompt": f"When is tide {number}?", "number": number} for number in range(rows)]
        prompts, failed = load_rows(tmp_path, TOKENIZER, written, "grpo").train, []
        job = SimpleNamespace(
            config=config,
            tokenizer=TOKENIZER,
            reading=Reading(),
            stop_ids=[TOKENIZER.eos_token_id],
            examples=SimpleNamespace(train=prompts, valid=[], sources=(), at=lambda row, *_: [prompts[row]]),
            grader=None,
            phase=nullcontext,
            note=print,
            check_stop=list,
        )
        folder = SimpleNamespace(log_samples=lambda kind, iteration, logged: failed.extend(logged))
        fresh = {"state": LoopState(0, 0), "resumed_after": 0, "in_flight": [], "roles": {}}
        run = SimpleNamespace(job=job, config=config, folder=folder, **fresh)
        with ExitStack() as cleanup:
            rollout = Rollout(ranks or Ranks(), job.stop_ids)
            groups, metrics = cleanup.enter_context(Episodes(run, rollout, open_player(job, cleanup))).take(1)
        return SimpleNamespace(groups=groups, metrics=metrics, failed=failed)

    return taken


HEARD = {}  # by the reward of an episode that ended well: the serial numbers of the tokens that it was given


async def wandering(messages, row, policy):
    """It continues, forks, edits, asks side by side, gives calls up, leaves them running, and may fail."""
    draw, heard, conversations = random.Random(policy.seed), [], [messages, [user("Another thing")]]

    async def ask():
        asked = draw.choice([*conversations, *conversations[-1:] * 3])
        reply, turn = await policy.reply(asked, max_tokens=draw.choice([None, 1, 5]))
        heard.extend(turn.log_probs.tolist())
        message = reply.message | draw.choice([{}, {}, {"content": reply.message["content"][:2]}])
        conversations.append([*asked, message, {"role": draw.choice(["user", "tool"]), "content": "So?"}])

    await ask()
    for _ in range(draw.randrange(6)):
        calls = [asyncio.ensure_future(ask()) for _ in range(draw.choice([1, 1, 3]))]
        await asyncio.wait(calls, return_when=draw.choice([asyncio.ALL_COMPLETED, asyncio.FIRST_COMPLETED]))
        for call in calls:
            call.cancel()
    if draw.random() < 0.2:
        raise KeyError
    HEARD[reward := draw.random()] = heard
    return reward


@pytest.mark.parametrize("seed", range(4))
def test_each_token_that_an_agent_was_given_is_trained_once_where_it_was_drawn_and_no_other_is(take, seed):
    HEARD.clear()
    ranks = Ranks(seed)
    taken = take(wandering, 6, ranks, n_samples_per_prompt=4 + seed, episode_concurrency=[None, 5][seed % 2])
    episodes = list(chain(*taken.groups))
    assert sorted(episode.reward for episode in episodes) == sorted(HEARD) and taken.failed
    samples = as_samples(episodes)
    for episode, sample in zip(episodes, samples, strict=True):
        serials = np.full(sample.length, -1)
        scored = np.ones(len(sample.response), bool) if sample.scored is None else sample.scored
        serials[len(sample.prompt) :][scored] = sample.targets["sampler_log_prob"]
        assert Counter(serials[serials >= 0].tolist()) == Counter(HEARD[episode.reward])
        ids = np.concatenate([sample.prompt, sample.response])
        for branch, marks in zip(sample.by_branch(ids), sample.by_branch(serials), strict=True):
            for place in np.flatnonzero(marks >= 0):
                assert tuple(branch[: place + 1]) == ranks.drawn[marks[place]]
    assert any(sample.forks for sample in samples) and not any(ranks.running)


SAMPLING, RETURNED = threading.Event(), threading.Event()


async def hasty(messages, row, policy):
    await policy(messages)
    left = asyncio.ensure_future(policy([user("Never heard")], max_tokens=7))
    left.add_done_callback(lambda call: call.cancelled() or call.exception())
    await asyncio.to_thread(SAMPLING.wait, PATIENCE_SECONDS)
    asyncio.get_running_loop().call_later(0.05, RETURNED.set)
    return 1.0


class FinishingLate(Ranks):
    def _answer(self, request):
        if request.max_tokens == 7:
            SAMPLING.set()
            RETURNED.wait(PATIENCE_SECONDS)
        return super()._answer(request)


def test_a_call_that_ends_in_the_same_step_as_its_agent_is_not_the_last_reply(take):
    for _ in range(8):
        SAMPLING.clear(), RETURNED.clear()
        taken = take(hasty, 1, FinishingLate(), n_samples_per_prompt=1, adv_estimator=named(np.copy))
        assert taken.metrics["turns/max"] == 1


async def with_a_service(messages, row, policy):
    await policy(messages)
    raise [KeyError(), OutageError("the index is down"), ConnectionRefusedError()][row["number"]]


def test_an_outage_in_an_agents_own_code_never_gets_the_failure_score(take):
    taken = take(with_a_service, 3, verifier_failure_score=-1)
    assert [[episode.reward for episode in group] for group in taken.groups] == [[-1] * 4]
    assert taken.failed[4]["cause"] == "the agent met an outage: OutageError: the index is down"


TOO_LONG = [user("tide " * 9999)]


async def running_out(messages, row, policy):
    await policy(messages)
    if row["number"] == 0:  # the second call finds room after the first has found none
        await asyncio.gather(policy(TOO_LONG), policy(messages))
    if row["number"] == 1:
        async with asyncio.TaskGroup() as calls:
            calls.create_task(policy(TOO_LONG))
    with suppress(UserError):
        await policy(TOO_LONG)
    return row["misspelt"]


def test_only_the_lack_of_room_itself_ends_an_agent_as_cut_off(take):
    failed = take(running_out, 3, verifier_failure_score=0).failed[::4]
    assert [row["finish_reason"] for row in failed[:2]] == ["length", "length"]
    assert ["KeyError: 'misspelt'" in row["cause"] for row in failed] == [False, False, True]
    assert all("ended with no reward" in row["cause"] for row in failed[:2])


PENALTY = {"overlong_buffer_enable": True, "max_total_response_length": 3000, "overlong_buffer": 2990}


async def overflowing(messages, row, policy):
    await policy(messages)
    with suppress(UserError):
        await policy(TOO_LONG)
    return 1.0


def test_a_result_that_passes_the_limit_costs_the_whole_length_penalty(take):
    groups = take(overflowing, **PENALTY, overlong_buffer_penalty_factor=0.25).groups
    assert {episode.reward for episode in chain(*groups)} == {0.75}


async def planning(messages, row, policy):
    await policy([user("?")], max_tokens=1)
    await policy(messages, max_tokens=1)
    return 1.0


def test_the_rows_prompt_does_not_count_as_length_after_a_shorter_first_call(take):
    assert {episode.length for episode in chain(*take(planning).groups)} == {1}


async def solving_the_first(messages, row, policy):
    await policy([*messages, await policy(messages), user("Sure?")])
    return policy.seed % 997 * (row["number"] == 0)


def test_the_filter_reads_an_agents_own_score_without_the_length_penalty(take):
    groups = take(solving_the_first, 3, **PENALTY, filter_groups_enable=True).groups
    assert [group[0].group for group in groups] == [0]


def test_a_switch_that_is_off_in_words_leaves_the_limits_of_a_single_turn():
    keys = {"multi_turn_enable": "false", "max_total_response_length": 4096, "tool_config_path": "absent"}
    config = data_config("rows.jsonl", rl=keys)
    assert config.max_response_tokens == config.generate.sampling_config.max_tokens
    assert config.rl.tool_config_path is None
