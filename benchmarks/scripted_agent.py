"""The benchmarks' agent. It speaks in ids, so that both trainers compute just as many tokens."""

import zlib
from typing import Any

import numpy as np


def result_of(ids: list[int], tokens: int) -> list[int]:
    """A tool's answer, which differs from one call to the next."""
    return np.random.default_rng(ids).integers(100, 250, tokens).tolist()


async def agent(messages: list, row: dict, policy: Any) -> float:
    context = list(row["opening"])
    for _ in range(row["turns"]):
        await policy.sample(np.array(context, np.int32))
        ids = policy.turns[-1].ids.tolist()
        context += ids + result_of(ids, row["result"])
    return zlib.crc32(repr(context).encode()) / 2**32
