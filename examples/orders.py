"""The task of `make demo-agent`: questions about orders, whose answers are only in a table behind a tool.

`look_up` is the tool: rl_config.tools=[examples/orders.py:look_up]. Its hints and docstring give its schema.
`python examples/orders.py FOLDER SEED` writes the questions, and traces from which SFT learns a call's form.
"""

import json
import random
import sys
from itertools import cycle
from pathlib import Path
from typing import Any, Literal

VALUES = {
    "customer": ["Alice", "Ben", "Carla", "David", "Emma", "Frank", "Grace", "Henry", "Irene", "Jack"],
    "item": ["lamp", "chair", "kettle", "radio", "tent", "clock", "mirror", "pillow", "guitar", "camera"],
    "city": ["Paris", "Rome", "Oslo", "Cairo", "Lima", "Tokyo", "Delhi", "Berlin", "Madrid", "Sydney"],
    "price": [str(price) for price in range(10, 100)],
}
QUESTIONS = {
    "customer": "Which customer placed order {}?",
    "item": "Which item is in order {}?",
    "city": "Which city is order {} going to?",
    "price": "What is the price of order {}?",
}
_random = random.Random(0)
ORDERS = {
    number: {column: _random.choice(values) for column, values in VALUES.items()}
    for number in range(100, 1000)
}


def look_up(order: int, column: Literal["customer", "item", "city", "price"]) -> str:
    """Reads the table of orders.

    Args:
        order: Its number.
        column: What to read.
    """
    if order not in ORDERS:
        raise ValueError(f"There is no order {order}.")  # the model gets this as the call's result
    return ORDERS[order][column]


def question(order: int, column: str) -> dict[str, Any]:
    """A row for RL. The default verifier compares the episode's last reply with `answer`."""
    return {"question": QUESTIONS[column].format(order), "answer": ORDERS[order][column]}


def trace(order: int, column: str, schema: dict[str, Any]) -> dict[str, Any]:
    """A row for SFT. Any column answers its request, so which one a question needs is left to RL."""
    call = {"name": "look_up", "arguments": {"order": order, "column": column}}
    messages = [
        {"role": "user", "content": f"Tell me one fact about order {order}."},
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "content": ORDERS[order][column]},
        {"role": "assistant", "content": ORDERS[order][column]},
    ]
    return {"messages": messages, "tools": [schema]}


def write_rows(folder: Path, seed: int) -> None:
    """No order is in two files, so the held-out answers cannot be remembered."""
    from transformers.utils import get_json_schema

    schema = get_json_schema(look_up)
    orders = random.Random(seed).sample(list(ORDERS), len(ORDERS))
    cells = list(zip(orders, cycle(QUESTIONS)))  # the columns take turns
    files = {
        "test": [question(*cell) for cell in cells[:64]],
        "traces": [trace(*cell, schema) for cell in cells[64:320]],
        "train": [question(*cell) for cell in cells[320:]],
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    write_rows(Path(sys.argv[1]), int(sys.argv[2]))
