"""The agent that a config names: a single turn, the tool loop, or the user's own function."""

import copy
import inspect
import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, SupportsFloat

from mindspeed_rl_port.agents.dialogue import Template
from mindspeed_rl_port.agents.endpoint import Endpoint
from mindspeed_rl_port.agents.failures import EpisodeError
from mindspeed_rl_port.agents.play import Player
from mindspeed_rl_port.agents.policy import Agent, Chat, Policy
from mindspeed_rl_port.agents.tools.caller import described
from mindspeed_rl_port.agents.tools.loop import open_tool_loop
from mindspeed_rl_port.agents.tools.outages import outage_in
from mindspeed_rl_port.agents.user_calls import UserCalls
from mindspeed_rl_port.config.user_code import load_function
from mindspeed_rl_port.data.examples import Prompt
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.run.job import Job

MODEL_NAME = "policy"


def open_player(job: Job, cleanup: ExitStack) -> Player:
    """Loads the user's code and tries the template, so that a mistake shows before a worker starts."""
    config, rl = job.config, job.config.rl
    if not rl.has_agent:
        return Player()
    template = Template(job.tokenizer, config.data, job.reading, job.stop_ids, rl.tool_parser_format)
    for prompts in filter(len, (job.examples.train, job.examples.valid)):
        job.note(*template.check(prompts[0], rl.uses_tools))
    user_calls = cleanup.enter_context(UserCalls())
    endpoint = cleanup.enter_context(Endpoint(rl.endpoint_host, rl.endpoint_port, MODEL_NAME, job.note))
    if rl.agent:
        agent = _users_agent(rl.agent, load_function(rl.agent), user_calls)
    else:
        agent = open_tool_loop(config, user_calls, cleanup, job.note)
    chat = Chat(template, endpoint, config.max_sample_tokens)
    return Player(agent, chat, rl.episode_timeout, rl.episode_concurrency)


def _users_agent(name: str, function: Callable[..., Any], user_calls: UserCalls) -> Agent:
    try:
        inspect.signature(function).bind("messages", "row", "policy")
    except TypeError as error:
        raise UserError(
            f"rl_config.agent: {name} cannot be called ({error}). "
            "Write async def agent(messages, row, policy)."
        ) from None

    async def agent(prompt: Prompt, policy: Policy) -> float | None:
        try:
            reward = await user_calls.call(function, policy.opening, copy.deepcopy(dict(prompt.row)), policy)
        except Exception as error:
            if outage := outage_in(error):
                raise EpisodeError(f"the agent met an outage: {described(outage)}") from error
            raise
        finally:
            _count_calls(policy)
        if reward is not None and not (isinstance(reward, SupportsFloat) and math.isfinite(reward)):
            raise UserError(f"it returned {reward!r:.60}. Return a number, or None to use the verifiers")
        return None if reward is None else float(reward)

    return agent


def _count_calls(policy: Policy) -> None:
    """The agent runs its own tools, so only the replies are known, and of errors only the malformed calls."""
    for exchange in policy.exchanges:
        calls, malformed = len(exchange.answer.get("tool_calls", ())), exchange.malformed_calls
        policy.counts.update(tool_rounds=int(calls > 0), tool_calls=calls + malformed, tool_errors=malformed)
