"""Runs the tool loop against a scripted stand-in for the policy."""

import asyncio
from collections import Counter
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from types import SimpleNamespace

import numpy as np

from mindspeed_rl_port.agents.tools.loop import open_tool_loop
from mindspeed_rl_port.agents.user_calls import UserCalls
from mindspeed_rl_port.data.examples import Prompt
from tests.support.loading import data_config

PATIENCE_SECONDS = 60  # after which a test that would hang fails


def calling(*calls, malformed=(), finish_reason="stop"):
    """A reply that makes these calls, each a tool's name and its arguments."""
    message = {"role": "assistant", "content": ""}
    for number, (name, arguments) in enumerate(calls):
        call = {
            "id": f"call_{number}",
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }
        message.setdefault("tool_calls", []).append(call)
    return SimpleNamespace(message=message, malformed=list(malformed)), SimpleNamespace(
        finish_reason=finish_reason, context=[1] * 9
    )


class Script:
    """Gives its replies in order, or raises them, and then one that calls nothing."""

    def __init__(self, *replies, row=None, tools=()):
        self.prompt = Prompt(np.array([1]), "Go.", "", row or {}, place="line 1", options={"tools": tools})
        self.counts, self.asked, self._replies = Counter(), [], list(replies)

    @property
    def opening(self):
        return [{"role": "user", "content": "Go."}]

    @property
    def results(self):
        """The tools' texts in the last conversation that it was given."""
        return [message["content"] for message in self.asked[-1] if message["role"] == "tool"]

    async def reply(self, messages, tools):
        self.asked.append(deepcopy(messages))
        self.tools = tools
        reply = self._replies.pop(0) if self._replies else calling()
        if isinstance(reply, Exception):
            raise reply
        return reply


def named(function):
    return f"{function.__module__}:{function.__name__}"


@contextmanager
def tool_loop(*functions, notes=None, **rl):
    rl = {"tools": list(map(named, functions)), **rl}
    with ExitStack() as cleanup:
        user_calls, note = cleanup.enter_context(UserCalls()), ([] if notes is None else notes).append
        yield open_tool_loop(data_config("rows.jsonl", rl=rl), user_calls, cleanup, note)


def play_all(agent, *scripts):
    """All at once, on a new event loop as each batch has. Returns each episode's reward or exception."""

    async def together():
        episodes = asyncio.gather(
            *(agent(script.prompt, script) for script in scripts), return_exceptions=True
        )
        return await asyncio.wait_for(episodes, PATIENCE_SECONDS)

    return asyncio.run(together())


def results_of(agent, *calls):
    """What the model reads after one round of these calls. Raises what fails the episode."""
    (outcome,) = play_all(agent, script := Script(calling(*calls)))
    if isinstance(outcome, BaseException):
        raise outcome
    return script.results
