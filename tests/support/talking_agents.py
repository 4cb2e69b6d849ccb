"""A tiny model under Qwen3's real template, and agents that talk to it."""

import asyncio
import functools
import os
import shutil
import time
import zlib
from pathlib import Path

from safetensors.torch import load_file, save_file

from tests.support.chat_models import real_template, tokenizer_for
from tests.support.recorded_run import run_config
from tests.support.tiny import model_folder


@functools.cache
def qwen3_folder(family="qwen3"):
    """Random, except that it often closes a think block or ends its turn."""
    tokenizer = tokenizer_for(real_template("qwen3"), eos_token="<|im_end|>")
    start = model_folder(family, vocab_size=640, eos_token_id=tokenizer.eos_token_id)  # some ids have no text
    folder = Path(shutil.copytree(start, start.with_name(f"{start.name}-talking")))
    tokenizer.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    head = tensors.get("lm_head.weight", tensors["model.embed_tokens.weight"])
    head[tokenizer.convert_tokens_to_ids(["</think>", "<|im_end|>"])] *= 3
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def agent_config(folder, agent, stage="ray_grpo", run=None, rl=None, questions=("tide?", "port?"), **others):
    rows = [{"question": question, "number": number} for number, question in enumerate(questions)]
    named = {"agent": f"{__name__}:{agent}"} if agent else {}
    run = {"prompt_type": None, **(run or {})}
    return run_config(
        folder, stage, rows, others.pop("model", None) or qwen3_folder(), run, named | (rl or {}), **others
    )


def score(messages):
    return zlib.crc32(repr(messages).encode()) % 10 / 8


def user(text):
    return {"role": "user", "content": text}


async def five_turns(messages, row, policy):
    for _ in range(5):
        messages += [await policy(messages), user("And then?")]
    return score(messages)


async def every_shape(messages, row, policy):
    """A continued turn, two parallel ones, a rewritten history and an unrelated conversation."""
    messages += [await policy(messages), {"role": "tool", "content": "14:10"}]
    first, second = await asyncio.gather(policy(messages), policy(messages, max_tokens=3))
    aside = await policy([user(f"Sum up: {second['content']}")])
    return score([aside, await policy([*messages, first, user("Sure?")])])


async def unscored(messages, row, policy):
    await five_turns(messages, row, policy)


async def by_number(messages, row, policy):
    """Row 0 scores itself, 1 leaves it to the verifiers, 2 raises, and 3 never calls the policy."""
    if row["number"] == 3:
        return 1.0
    reply = await policy([*messages, await policy(messages), user("Go on")])
    return {0: score(reply), 1: None}[row["number"]]


def over_http(messages, row, policy):
    """While the file PAUSE exists, it reports its port and waits in the middle of row 3's episode."""
    import openai

    with openai.OpenAI(base_url=policy.base_url, api_key=policy.api_key, max_retries=0) as client:
        for _ in range(2):
            reply = client.chat.completions.create(model="any", messages=messages).choices[0].message
            messages += [reply, user("And then?")]
            while row["number"] == 3 and (pause := Path(os.environ.get("PAUSE", "/absent"))).exists():
                pause.with_name("url").write_text(policy.base_url)
                time.sleep(60)
    return score(reply.content)
