"""Environments in TRL's form. The policy is a scripted stand-in."""

import asyncio
import functools
import io
import sqlite3
import threading
import time

import pytest

from mindspeed_rl_port.agents.failures import ContextFullError, EpisodeError
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.rewards.grader import Grader
from tests.support.loading import data_config
from tests.support.tool_loop import Script, calling, named, play_all, tool_loop

CLOSED = []


class Ledger:
    """sqlite3 refuses to be used from a second thread."""

    def __init__(self):
        self.database, self.row = sqlite3.connect(":memory:"), {}

    def reset(self, **row):
        self.row = row
        self.database.execute("create table ledger (amount)")
        row.get("seen", []).append("changed")
        return row["hint"]

    def write(self, amount: int, pause: float = 0) -> str:
        """Adds an entry.

        Args:
            amount: Its amount.
            pause: Seconds to wait first.
        """
        time.sleep(pause)
        self.database.execute("insert into ledger values (?)", [10 // amount and amount])
        return self._amounts()

    def get_reward(self):
        return self.row.get("reward", sum(self._amounts()))

    def close(self):
        self.database.close()
        CLOSED.append(self.row.get("hint"))

    @property
    def broken(self):
        raise AssertionError

    def _amounts(self):
        return [amount for (amount,) in self.database.execute("select * from ledger")]


class AsyncLedger:
    async def reset(self, hint):
        self.loop, self.amounts, self.hint = asyncio.get_running_loop(), [], hint
        return hint

    async def write(self, amount: int, pause: float = 0) -> str:
        """Adds an entry.

        Args:
            amount: Its amount.
            pause: Seconds to wait first.
        """
        assert self.loop is asyncio.get_running_loop()
        await asyncio.sleep(pause)
        self.amounts.append(10 // amount and amount)
        return self.amounts

    async def get_reward(self):
        return sum(self.amounts)

    async def aclose(self):
        CLOSED.append(getattr(self, "hint", None))


def make_ledger():
    return Ledger()


def write(amount, **more):
    return "write", {"amount": amount, **more}


def clock() -> str:
    """Tells the time."""
    return "noon"


@pytest.fixture(autouse=True)
def nothing_closed():
    CLOSED.clear()


@pytest.mark.parametrize("factory", [Ledger, AsyncLedger, make_ledger])
def test_each_episode_has_its_own_object_whose_methods_run_in_order(factory):
    calls = write(1, pause=0.05), ("clock", {}), write(0), write(2)
    first = Script(calling(*calls), row={"hint": " Write.", "seen": []})
    cut_off = Script(calling(write(5)), ContextFullError(), row={"hint": None})
    with tool_loop(clock, environment=named(factory)) as agent:
        assert CLOSED == [None]  # the object that was made to learn the methods
        assert play_all(agent, first, cut_off) == [3.0, 5.0]
    assert [tool["function"]["name"] for tool in first.tools] == ["clock", "write"]
    assert [script.asked[0][0]["content"] for script in (first, cut_off)] == ["Go. Write.", "Go."]
    assert first.results[:2] == ["[1]", "noon"] and first.results[3] == "[1, 2]"
    assert first.results[2].startswith("Error: ZeroDivisionError")
    assert first.prompt.row["seen"] == []
    assert sorted(CLOSED, key=str) == [" Write.", None, None]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({}, "`reset` raised KeyError: 'hint'"),
        ({"hint": "", "reward": "good"}, "`get_reward` returned 'good', not a finite number"),
        ({"hint": "", "reward": float("inf")}, "`get_reward` returned inf"),
    ],
)
def test_an_error_that_is_not_the_models_fails_the_episode_and_still_closes(row, cause):
    with tool_loop(environment=named(Ledger)) as agent:
        (failure,) = play_all(agent, Script(row=row))
    assert isinstance(failure, EpisodeError) and cause in str(failure)
    assert len(CLOSED) == 2


def test_none_and_nan_are_no_reward():
    scripts = [Script(row={"hint": "", "reward": reward}) for reward in (None, float("nan"), True)]
    with tool_loop(environment=named(Ledger)) as agent:
        assert play_all(agent, *scripts) == [None, None, 1.0]


def test_an_episode_that_is_cancelled_closes_its_object():
    script = Script(calling(write(1, pause=600)), row={"hint": "mine"})

    async def cancelled(prompt, policy):
        episode = asyncio.create_task(agent(prompt, policy))
        while not script.asked:
            await asyncio.sleep(0.01)
        episode.cancel()
        await asyncio.wait([episode])
        return episode.cancelled()

    with tool_loop(environment=named(AsyncLedger)) as agent:
        assert play_all(cancelled, script) == [True]
    assert CLOSED == [None, "mine"]


class Door:
    release = threading.Event()

    def reset(self, **row): ...

    def close(self, door: str) -> str:
        """Closes a door.

        Args:
            door: Which.
        """
        return f"{door} is closed"


class Stuck(Door):
    def wait(self) -> str:
        """Hangs."""
        self.release.wait()

    def close(self):
        self.release.set()
        raise OSError("busy")


def test_a_close_that_takes_arguments_is_a_tool_and_verifiers_can_give_the_reward():
    script = Script(calling(("close", {"door": "A"})))
    with tool_loop(environment=named(Door), verifier_function=["final_answer"]) as agent:
        assert play_all(agent, script) == [None]
    assert script.results == ["A is closed"]


def test_an_object_whose_method_hangs_is_closed_all_the_same():
    notes, rl = [], {"verifier_function": ["final_answer"], "tool_timeout": 1}
    with tool_loop(environment=named(Stuck), notes=notes, **rl) as agent:
        Door.release.clear()
        (failure,) = play_all(agent, Script(calling(("wait", {}))))
    assert "'wait' did not answer" in str(failure) and Door.release.is_set()
    assert len(notes) == 1 and "`close` raised OSError: busy" in notes[0]


class NoReset: ...


class NeedsAnArgument(Door):
    def __init__(self, url): ...


class RewardsAReply(Door):
    def get_reward(self, reply): ...


class PublicHelper(Door):
    def helper(self): ...


class OwnClock(Ledger):
    def clock(self) -> str:
        """Tells the time."""


@pytest.mark.parametrize(
    ("factory", "problem"),
    [
        (NoReset, "has no method `reset`"),
        (NeedsAnArgument, "called with no arguments, but .* raised TypeError"),
        (RewardsAReply, "`get_reward` must take no arguments"),
        (PublicHelper, "its method `helper` .start the name with _"),
        (Door, "Nothing gives a reward"),
        (OwnClock, "Two tools are called 'clock'"),
    ],
)
def test_an_environment_that_cannot_work_is_refused_at_the_start(factory, problem):
    with pytest.raises(UserError, match=problem), tool_loop(clock, environment=named(factory)):
        pass


@pytest.mark.parametrize(
    "definition",
    [
        "(environments, **kwargs): return [each.reward for each in environments]",
        "(completions, **kwargs): return [each.reward for each in kwargs.get('environments', [])]",
    ],
)
def test_a_trl_reward_that_asks_for_environments_is_refused(definition, tmp_path):
    (tmp_path / "mine.py").write_text(f"def reward{definition}")
    rl = {"environment": named(Door), "verifier_function": [f"{tmp_path}/mine.py:reward"]}
    with (
        pytest.raises(UserError, match="Move its code into the environment's method `get_reward"),
        Grader(data_config("rows.jsonl", rl=rl).rl, {}, has_reward_model=False) as grader,
    ):
        grader.expect_columns({"prompt"})


class Session:
    async def reset(self, **row):
        self.client = io.StringIO()

    def get_reward(self):
        return 1

    def close(self):
        self.client.close()


def test_a_close_that_counts_on_reset_is_no_error_at_the_start():
    with tool_loop(environment=named(Session), notes=(notes := [])) as agent:
        assert play_all(agent, Script()) == [1.0] and not notes


@functools.cache
def the_one_session():
    return Session()


def test_episodes_may_have_one_object_in_turn_and_never_at_once():
    class Waiting(Script):
        async def reply(self, messages, tools):
            outcomes.extend(await asyncio.gather(agent(self.prompt, Script()), return_exceptions=True))
            assert not the_one_session().client.closed
            return calling()

    with tool_loop(environment=named(the_one_session)) as agent:
        outcomes = play_all(agent, Script())
        assert play_all(agent, Waiting()) == [1.0]
    assert outcomes[0] == 1.0 and "gave two episodes one object" in str(outcomes[1])
