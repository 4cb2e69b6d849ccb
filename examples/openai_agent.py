"""An agent program that knows only the `openai` client, and the few lines that train it.

    rl_config.agent=examples/openai_agent.py:agent

docs/endpoint.md describes the endpoint that it talks to.
"""

import json
import operator
import ssl

from openai import AsyncOpenAI, DefaultAsyncHttpxClient

MOST_TURNS = 4
CERTIFICATES = ssl.create_default_context()  # or else each episode's client may load them anew
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
CALCULATOR = {
    "type": "function",
    "function": {
        "name": "calculate",
        "description": "Adds, subtracts, multiplies or divides two numbers.",
        "parameters": {
            "type": "object",
            "properties": {
                "a": {"type": "number"},
                "operation": {"type": "string", "enum": list(OPERATIONS)},
                "b": {"type": "number"},
            },
            "required": ["a", "operation", "b"],
        },
    },
}


def calculate(a: float, operation: str, b: float) -> str:
    return f"{OPERATIONS[operation](float(a), float(b)):.15g}"


async def solve(client: AsyncOpenAI, messages: list) -> str | None:
    """The program as it would run against any provider."""
    for _ in range(MOST_TURNS):
        completion = await client.chat.completions.create(
            model="policy", messages=messages, tools=[CALCULATOR]
        )
        reply = completion.choices[0].message
        if not reply.tool_calls:
            return reply.content
        messages.append(reply)
        for call in reply.tool_calls:
            # An exception would fail the episode, and the model would never learn from its bad call.
            try:
                if call.function.name != "calculate":
                    raise ValueError("the only tool is calculate")
                result = calculate(**json.loads(call.function.arguments))
            except (ArithmeticError, KeyError, TypeError, ValueError) as error:
                result = f"Error: {error!r}"
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return None


async def agent(messages, row, policy) -> None:
    """It returns no reward, so the run's verifiers score the last reply."""
    url, key = policy.base_url, policy.api_key
    http = DefaultAsyncHttpxClient(verify=CERTIFICATES)
    async with AsyncOpenAI(base_url=url, api_key=key, http_client=http, timeout=600) as client:
        await solve(client, messages)
