"""The tool loop: an agent that runs the policy's calls and sends back their results, until it makes none."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from copy import deepcopy
from typing import Any

from mindspeed_rl_port.agents.dialogue import Reply
from mindspeed_rl_port.agents.failures import ContextFullError, EpisodeError
from mindspeed_rl_port.agents.policy import Agent, Policy
from mindspeed_rl_port.agents.tools.caller import Caller, Result
from mindspeed_rl_port.agents.tools.environment import Environment
from mindspeed_rl_port.agents.tools.files import tools_in_file
from mindspeed_rl_port.agents.tools.functions import Signature
from mindspeed_rl_port.agents.tools.results import truncated
from mindspeed_rl_port.agents.tools.tool import Tool, episode_row
from mindspeed_rl_port.agents.user_calls import UserCalls
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.config.user_code import load_function
from mindspeed_rl_port.data.examples import Prompt
from mindspeed_rl_port.data.messages import Message, has_text
from mindspeed_rl_port.errors import Note, UserError


def open_tool_loop(config: Config, user_calls: UserCalls, cleanup: ExitStack, note: Note) -> Agent:
    rl, tools = config.rl, []
    for spec in rl.tools:
        function = load_function(spec)
        tools.append(Signature(function, f"rl_config.tools: '{spec}'").tool(function, user_calls.call))
    if rl.tool_config_path:
        tools += tools_in_file(rl.tool_config_path, user_calls, cleanup, note)
    environment = Environment(rl.environment, user_calls, rl.tool_timeout, note) if rl.environment else None
    if environment and config.needs_rewards and not (environment.has_reward or config.has_scorer):
        raise UserError(
            f"Nothing gives a reward: rl_config.environment '{rl.environment}' has no method `get_reward`. "
            "Add one, or name a verifier in rl_config.verifier_function."
        )
    return ToolLoop(config, tools, environment, note)


class ToolLoop:
    def __init__(
        self, config: Config, tools: list[Tool], environment: Environment | None, note: Note
    ) -> None:
        names = Counter([*(tool.name for tool in tools), *(environment.signatures if environment else ())])
        if repeated := [name for name, count in names.items() if count > 1]:
            raise UserError(
                f"Two tools are called '{repeated[0]}', so the model could not tell them apart. Rename or "
                "remove one, in rl_config.tools, rl_config.tool_config_path or rl_config.environment."
            )
        self._rl, self._tools, self._environment = config.rl, tools, environment
        self._prompt_tokens = config.max_prompt_tokens
        self._caller = Caller(self._rl.tool_concurrency, self._rl.tool_timeout, note)

    async def __call__(self, prompt: Prompt, policy: Policy) -> float | None:
        episode_row.set(prompt.row)
        messages = policy.opening
        if not self._environment:
            await self._converse(prompt, policy, messages, [])
            return None
        async with self._environment.opened() as instance:
            if observation := await instance.reset(prompt.row):
                if not messages:
                    raise EpisodeError(
                        "preprocessed rows have no message to hold `reset`'s text. Use raw data"
                    )
                messages[-1]["content"] += observation
            if messages and not any(
                map(has_text, [m for m in messages if m["role"] != "system"] or messages)
            ):
                raise EpisodeError(
                    "the row has no prompt, and the environment's `reset` returned no text. Return the task "
                    "from `reset`, or name its column with megatron_training.map_keys.prompt"
                )
            await self._converse(prompt, policy, messages, instance.tools())
            return await instance.reward()

    async def _converse(
        self, prompt: Prompt, policy: Policy, messages: list[Message], methods: list[Tool]
    ) -> None:
        schemas = self._schemas(prompt, [*self._tools, *methods])
        policy.response_budget = self._rl.max_total_response_length
        reply, turn = await policy.reply(messages, schemas)
        self._check_room(len(turn.context))
        rounds = 0
        while turn.finish_reason != "length" and rounds != self._rl.max_tool_calls:
            if not (results := await self._answers(reply, methods, policy.counts)):
                return
            messages, made_calls = [*messages, reply.message, *results], "tool_calls" in reply.message
            try:
                reply, turn = await policy.reply(messages, schemas)
            except ContextFullError:
                return  # The policy knows that it was cut off, and an environment still gives its reward.
            rounds += 1
            policy.counts["tool_rounds"] += made_calls  # rewards pay for these, and so not for malformed ones

    def _check_room(self, tokens: int) -> None:
        """Rows are held to max_prompt_length before the loop adds to them."""
        if tokens > self._prompt_tokens:
            self._caller.note_once(
                "a long opening",
                f"With the tools' schemas and any text from `reset`, a prompt has {tokens:,} tokens. What "
                "passes rl_config.max_prompt_length is taken from the room for replies, so raise that key.",
            )

    def _schemas(self, prompt: Prompt, tools: list[Tool]) -> list[dict[str, Any]]:
        """A row may describe a tool in its own words."""
        own = {
            schema.get("function", schema).get("name"): schema for schema in prompt.options.get("tools", ())
        }
        schemas = [own.pop(tool.name, tool.schema) for tool in tools]
        if own:
            self._caller.note_once(
                "a row's schemas",
                f"{prompt.place} has a schema for {next(iter(own))!r:.60}, but the run has no such tool. "
                "Such schemas are left out of the prompts. If the model needs it, add it to rl_config.tools.",
            )
        return schemas

    async def _answers(self, reply: Reply, methods: Sequence[Tool], counts: Counter[str]) -> list[Message]:
        """A message for each of the reply's calls, in their order, and then for each malformed one."""
        rl, calls = self._rl, reply.message.get("tool_calls", [])
        results = await self._run([call["function"] for call in calls[: rl.max_parallel_calls]], methods)
        dropped = f"Error: this call was not run, since a reply may make at most {rl.max_parallel_calls}."
        results += [Result(dropped, True)] * (len(calls) - len(results))
        results += [Result(f"Error: {problem}", True) for problem in reply.malformed]
        counts.update(tool_calls=len(results), tool_errors=sum(result.is_error for result in results))
        answered = [{"name": call["function"]["name"], "tool_call_id": call["id"]} for call in calls]
        answered += [{}] * len(reply.malformed)
        return [
            {"role": "tool", "content": self._shown(result.text), **call}
            for result, call in zip(results, answered, strict=True)
        ]

    async def _run(self, calls: Sequence[dict[str, Any]], methods: Sequence[Tool]) -> list[Result]:
        """All at once, except that an environment's methods, which share its state, run in order."""
        tools = {tool.name: tool for tool in (*self._tools, *methods)}
        in_order, method_names = asyncio.Lock(), {tool.name for tool in methods}

        async def run(call: dict[str, Any]) -> Result:
            async with in_order if call["name"] in method_names else nullcontext():
                return await self._caller.call(tools, call["name"], deepcopy(call["arguments"]))

        tasks = [asyncio.create_task(run(call)) for call in calls]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:  # after one has failed the episode
                task.cancel()

    def _shown(self, text: str) -> str:
        text = truncated(text, self._rl.max_tool_response_length, self._rl.tool_response_truncate_side)
        return text.encode(errors="replace").decode()  # a tokenizer refuses half of a surrogate pair
