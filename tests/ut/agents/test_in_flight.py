"""Which groups an iteration trains, over the real handle. Only the ranks are made up."""

import asyncio
import random
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from copy import deepcopy
from dataclasses import replace
from itertools import chain
from types import SimpleNamespace

import numpy as np
import pytest

from mindspeed_rl_port.agents.choose import open_player
from mindspeed_rl_port.agents.episodes import Episodes
from mindspeed_rl_port.data.row_reader import Reading
from mindspeed_rl_port.errors import RunError
from mindspeed_rl_port.rollout.backend import Progress
from mindspeed_rl_port.rollout.handle import Rollout, WeightStream
from mindspeed_rl_port.run.saved_groups import read_in_flight, write_in_flight
from mindspeed_rl_port.storage.loop_state import LoopState
from tests.support.chat_models import load_rows, real_template, tokenizer_for
from tests.support.loading import data_config
from tests.support.talking_agents import user
from tests.support.tool_loop import PATIENCE_SECONDS, named

TOKENIZER = tokenizer_for(real_template("qwen2_5"), eos_token="<|im_end|>")
WORD = TOKENIZER.encode("a")[0]
BATCH, ITERATIONS = 4, 12
BOUNDS = [(1, None), (2, None), (2, 5), (2, 12), (3, 14)]  # max_staleness and groups_in_flight


def length_of(seed):
    return min(1 + int(random.Random(seed).lognormvariate(1.5, 1)), 100)


class Ranks:
    """A token a step, to a long-tailed length that follows from the seed. Its log-prob counts the tokens."""

    size, usable = 1, True

    def __init__(self):
        self.running, self.steps, self.holds_device = {}, 0, False

    def call(self, method, arguments):
        self.running |= {each.ticket: (each, Progress()) for each in arguments[0][0]}
        self.steps, self.holds_device = self.steps + 1, True
        for (_, request, sampled), progress in self.running.values():
            count = len(sampled) + len(progress.ids) + 1
            stops = count == length_of(request.seed)
            progress.add(TOKENIZER.eos_token_id if stops else WORD, count, stops, False)
        return [{t: self.running.pop(t)[1] for t in list(self.running) if self.running[t][1].finished}]

    def call_all(self, method, tickets=(), *others):
        self.holds_device = {"sync_sampler": True, "withdraw": self.holds_device}.get(method, False)
        leaving = tickets if method == "withdraw" else list(self.running)
        return [{ticket: self.running.pop(ticket)[1] for ticket in leaving}]


class Separate(Rollout):
    is_separate = True

    def _work(self, in_background):
        super()._work(False)  # these ranks train nothing


async def one_turn(messages, row, policy):
    """The samples of every third row score alike."""
    await policy(messages)
    return policy.seed % 997 if row["number"] % 3 else 0


async def three_turns(messages, row, policy):
    for _ in range(3):
        messages += [await policy(messages), user("So?")]
    return 1


@pytest.fixture
def training(tmp_path):
    prompts = load_rows(
        tmp_path, TOKENIZER, [{"prompt": "When?", "number": n} for n in range(30)], "grpo"
    ).train

    @contextmanager
    def trained(agent=one_turn, handle=Rollout, resumed=None, in_step=False, **rl):
        """A user's agent has its own thread. One `in_step` has none, so no clock decides how far it is."""
        rl = {"agent": named(agent), "rule_reward": False, "n_samples_per_prompt": 3, "max_staleness": 2} | rl
        config = data_config("rows.jsonl", rl={"filter_groups_train_batch_size": BATCH} | rl)
        config = config.replace(run={"global_batch_size": BATCH, "train_iters": ITERATIONS})
        examples = SimpleNamespace(train=prompts, valid=[], sources=(), at=lambda p, *_: [prompts[p % 30]])
        job = SimpleNamespace(config=config, tokenizer=TOKENIZER, reading=Reading(), examples=examples)
        vars(job).update(stop_ids=[TOKENIZER.eos_token_id], grader=None, phase=nullcontext)
        vars(job).update(note=print, check_stop=list)
        run = SimpleNamespace(job=job, config=config, roles={}, ranks=Ranks())
        run.folder = SimpleNamespace(log_samples=lambda *_: None)
        run.resumed_after, run.state, run.in_flight = resumed or (0, LoopState(0, 0), [])
        rollout, weights = handle(run.ranks, job.stop_ids), WeightStream(run.ranks, "actor")
        rollout.load(weights, run.resumed_after)

        def iteration(number, update=lambda: None):
            groups, run.metrics = run.episodes.take(number)
            update()
            with run.episodes.held():
                rollout.load(weights, number)
            return groups

        with ExitStack() as cleanup:
            player = open_player(job, cleanup)
            if in_step:
                player = replace(
                    player, agent=lambda prompt, policy: agent(policy.opening, prompt.row, policy)
                )
            run.episodes = cleanup.enter_context(Episodes(run, rollout, player))
            run.iteration = iteration
            run.to_the_end = lambda: {n: iteration(n) for n in range(run.resumed_after + 1, ITERATIONS + 1)}
            yield run

    return trained


def turns_of(groups):
    return [turn for episode in chain(*groups) for turn in episode.turns]


def lags(batches):
    return [n - 1 - turn.versions.min() for n, groups in batches.items() for turn in turns_of(groups)]


def positions(batches):
    return [group[0].position for groups in batches.values() for group in groups]


@pytest.mark.parametrize("handle", [Rollout, Separate])
@pytest.mark.parametrize(("staleness", "in_flight"), BOUNDS)
def test_every_row_is_trained_once_and_whole_within_the_bound(training, handle, staleness, in_flight):
    with training(max_staleness=0) as fresh:
        expected = fresh.to_the_end()
    with training(handle=handle, max_staleness=staleness, groups_in_flight=in_flight) as run:
        batches = run.to_the_end()
    assert {len(groups) for groups in batches.values()} == {BATCH}
    assert sorted(positions(batches)) == positions(expected) == list(range(BATCH * ITERATIONS))
    assert 0 < max(lags(batches)) <= staleness and max(lags(expected)) == 0
    turns = turns_of(chain(*batches.values()))
    assert all(turn.log_probs.tolist() == list(range(1, len(turn.ids) + 1)) for turn in turns)
    assert Counter(len(t.ids) for t in turns) == Counter(
        len(t.ids) for t in turns_of(chain(*expected.values()))
    )
    assert not run.in_flight


@pytest.mark.parametrize("handle", [Rollout, Separate])
@pytest.mark.parametrize(("staleness", "in_flight"), BOUNDS)
def test_stale_samples_save_steps_of_the_sampler(training, handle, staleness, in_flight):
    with training(max_staleness=0, in_step=True) as fresh:
        fresh.to_the_end()
    with training(handle=handle, max_staleness=staleness, groups_in_flight=in_flight, in_step=True) as run:
        batches = run.to_the_end()
    assert run.ranks.steps < fresh.ranks.steps and 0 < max(lags(batches)) <= staleness


def test_a_quick_group_overtakes_a_slow_one_until_that_is_due(training):
    with training(in_step=True) as run:
        batches = run.to_the_end()
    assert positions(batches) != sorted(positions(batches))
    assert max(len(set(turn.versions)) for turn in turns_of(chain(*batches.values()))) == 3


@pytest.mark.parametrize("handle", [Rollout, Separate])
def test_the_filter_drops_flat_groups_and_no_others(training, handle):
    with training(handle=handle, filter_groups_enable=True, filter_groups_max_batches=0) as run:
        batches = run.to_the_end()
    assert sorted(positions(batches)) == [p for p in range(run.state.position) if p % 3]
    assert {len(groups) for groups in batches.values()} == {BATCH} and max(lags(batches)) <= 2


def test_a_limit_on_the_filter_gives_smaller_batches_and_keeps_the_bound(training):
    with training(
        filter_groups_enable=True, filter_groups_max_batches=1, max_staleness=1, in_step=True
    ) as run:
        batches = run.to_the_end()
    assert min(map(len, batches.values())) < BATCH and max(lags(batches)) == 1
    waiting = [group.position for group in run.in_flight if group.position % 3]
    assert sorted(positions(batches) + waiting) == [p for p in range(run.state.position) if p % 3]


async def broken(messages, row, policy):
    await policy(messages)
    raise KeyError


def test_an_agent_that_always_fails_is_reported_before_the_data_is_used_up(training):
    filtering = {"filter_groups_enable": True, "filter_groups_max_batches": 100}
    with training(broken, **filtering) as run, pytest.raises(RunError, match=r"All \d\d samples failed"):
        run.iteration(1)


async def breaking(messages, row, policy):
    """The first two groups are flat, and then there is an outage."""
    await policy(messages)
    return {0: 0, 1: 0}[row["number"]]


def test_an_outage_that_follows_flat_groups_does_not_use_up_the_data(training):
    with training(breaking, filter_groups_enable=True, filter_groups_max_batches=100, in_step=True) as run:
        run.iteration(1)
        assert run.state.position <= 5 * BATCH


async def one_token(messages, row, policy):
    await policy(messages, max_tokens=1)
    return 1


def test_the_sampler_leaves_the_device_before_an_update_that_needed_no_step(training):
    def update():
        assert not run.ranks.holds_device
        steps.append(run.ranks.steps)

    steps = []
    with training(one_token, groups_in_flight=3 * BATCH) as run:
        deadline = time.monotonic() + PATIENCE_SECONDS
        run.episodes._in_flight._start_more()
        while run.episodes._collector.is_sampling:
            assert time.monotonic() < deadline
            run.episodes._collector.advance()
        for number in (1, 2):
            run.iteration(number, update)
    assert steps[0] == steps[1]


def test_samplers_on_their_own_devices_go_on_with_new_turns_during_an_update(training):
    def update():
        deadline = time.monotonic() + PATIENCE_SECONDS
        while run.ranks.steps == before or run.episodes._collector.is_sampling:
            assert time.monotonic() < deadline
            time.sleep(0.01)

    with training(three_turns, Separate) as run:
        before = 0
        run.iteration(1, update)
    turns = [list(attempt.values()) for group in run.in_flight for attempt in group.attempts]
    assert len(run.in_flight) == 2 * BATCH
    assert all([turn.finish_reason for turn in each] == ["stop"] * 3 for each in turns)


def test_an_update_does_not_count_towards_an_episodes_timeout(training, monkeypatch):
    clock, skipped = time.monotonic, []
    monkeypatch.setattr(time, "monotonic", lambda: clock() + sum(skipped))
    with training(three_turns, episode_timeout=600) as run:
        for number in range(1, 5):
            groups = run.iteration(number, lambda: skipped.append(3600))
            assert run.metrics["reward/failed"] == 0
    assert max(lags({4: groups})) > 0


def test_an_evaluation_adds_no_token_to_the_groups_in_flight(training):
    def lengths():
        return [[len(turn.ids) for turn in a.values()] for group in run.in_flight for a in group.attempts]

    with training(in_step=True) as run:
        run.iteration(1)
        before = lengths()
        with run.episodes.set_aside() as collector:
            assert len(collector.collect(run.job.examples.train[:5], 2)) == 5
        assert lengths() == before and "paused" in str(run.in_flight)
        assert {len(run.iteration(number)) for number in (2, 3, 4)} == {BATCH}


WORDS = iter(())


async def changing(messages, row, policy):
    """Its second question is another after a resume."""
    messages += [await policy(messages), user(next(WORDS, "So?"))]
    await asyncio.sleep(0)
    await policy(messages)
    return 1


def resumed_state(run, folder, iteration):
    write_in_flight(folder, run.in_flight)
    return iteration, deepcopy(run.state), read_in_flight(folder)


def test_a_resumed_agent_gets_its_saved_turns_and_goes_on_in_the_middle_of_one(training, tmp_path):
    with training(three_turns, in_step=True) as run:
        first = {number: run.iteration(number) for number in (1, 2)}
    saved = {group.position: group for group in run.in_flight}
    with training(three_turns, resumed=resumed_state(run, tmp_path, 2)) as run:
        rest = run.to_the_end()
    assert sorted(positions(first | rest)) == list(range(BATCH * ITERATIONS)) and max(lags(rest)) <= 2
    kinds = set()
    for group in chain(*rest.values()):
        attempts = saved[group[0].position].attempts if group[0].position in saved else ()
        for episode, attempt in zip(group, attempts, strict=False):
            for turn, begun in zip(episode.turns, attempt.values(), strict=False):
                assert np.array_equal(turn.versions[: len(begun.ids)], begun.versions)
                assert turn.log_probs.tolist() == list(range(1, len(turn.ids) + 1))
                kinds.add((begun.finish_reason, len(begun.ids) > 0))
    assert kinds >= {("stop", True), ("paused", True)}


def test_a_saved_turn_is_not_given_for_another_context(training, tmp_path, monkeypatch):
    with training(changing, in_step=True) as run:
        run.iteration(1)
    assert any(len(attempt) == 2 for group in run.in_flight for attempt in group.attempts)
    monkeypatch.setitem(globals(), "WORDS", iter(["Why?"] * 999))
    with training(changing, resumed=resumed_state(run, tmp_path, 1)) as run:
        episodes = list(chain(*run.iteration(2)))
    assert any(episode.turns[0].versions[0] == 0 for episode in episodes)
    assert all(episode.turns[1].versions[0] == 1 for episode in episodes)
