"""Programs that know only the `openai` client, on the real policy: in whole runs and on scripted tokens."""

import json
import re
import threading
from itertools import count

import numpy as np
import openai
import pytest

from examples import openai_agent
from mindspeed_rl_port.agents.dialogue import Template
from mindspeed_rl_port.agents.endpoint import Endpoint
from mindspeed_rl_port.agents.play import Player
from mindspeed_rl_port.agents.policy import Chat
from mindspeed_rl_port.agents.user_calls import UserCalls
from mindspeed_rl_port.config.schema.data import RowSettings
from mindspeed_rl_port.data.row_reader import Reading
from mindspeed_rl_port.rollout.turns import Turn
from tests.oracles.plain_algorithms import replay_on_policy
from tests.support.chat_models import load_rows, real_template, tokenizer_for
from tests.support.paths import ROOT
from tests.support.playing import play
from tests.support.recorded_run import record
from tests.support.report_pages import page_of
from tests.support.talking_agents import agent_config

TOKENIZER = tokenizer_for(real_template("qwen3"), eos_token="<|im_end|>")
PROGRAM = """
import zlib
import openai

def streaming(messages, row, policy):
    with openai.OpenAI(base_url=policy.base_url, api_key=policy.api_key) as client:
        for _ in range(3):
            stream = client.chat.completions.create(model="", messages=messages, stream=True, temperature=0)
            reply, _ = (chunk.choices[0].delta for chunk in stream)  # the whole message, then its end
            messages += [reply, {"role": "user", "content": "And then?"}]
    return zlib.crc32(reply.content.encode()) % 10

async def direct(messages, row, policy):
    for _ in range(3):
        messages += [reply := await policy(messages), {"role": "user", "content": "And then?"}]
    return zlib.crc32(reply["content"].encode()) % 10
"""


def test_the_example_trains_with_the_gradients_of_transformers(tmp_path):
    config = agent_config(tmp_path, None, rl={"agent": f"{ROOT}/examples/openai_agent.py:agent"})
    replay_on_policy(config, recording := record(config))
    assert recording.metrics[1]["train/samples"] == 6 and recording.metrics[1]["actor/grad_norm"] > 0
    assert json.dumps(openai_agent.CALCULATOR) in TOKENIZER.decode(recording.rollouts(1)[0]["prompt_ids"])


def test_a_program_trains_on_the_tokens_that_calling_the_policy_gives(tmp_path, capsys):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    logs = []
    for name in ("direct", "streaming"):
        config = agent_config(tmp_path / name, None, rl={"agent": f"{program}:{name}"})
        rows = (recording := record(config)).rollouts(1)
        logs.append([(row["reward"], row["prompt_ids"], row["response_ids"]) for row in rows])
    assert logs[0] == logs[1]
    replay_on_policy(config, recording)
    assert capsys.readouterr().out.count("ignores the agent's temperature") == 1
    assert page_of(tmp_path / "streaming/run").source.count("<pre><mark>") == 6 * 3


class ScriptedRollout:
    """It gives each request the next of its texts, a character a token. An event holds a request back."""

    def __init__(self, *script):
        self._script, self._waiting, self._tickets = iter(script), {}, count()

    @property
    def unfinished(self):
        return sum(isinstance(text, str) for _, text in self._waiting.values())

    def submit(self, request, begun):
        self._waiting[ticket := next(self._tickets)] = request, next(self._script)
        return ticket

    def step(self, in_background):
        ticket = next(ticket for ticket, (_, text) in self._waiting.items() if isinstance(text, str))
        request, text = self._waiting.pop(ticket)
        pieces = re.findall(r"<[^>]+>|.", text, re.DOTALL)
        ids = np.concatenate([TOKENIZER.encode(piece) for piece in [*pieces, "<|im_end|>"]])
        return {ticket: Turn(request.context, ids, np.zeros(len(ids)), np.zeros(len(ids), int), "stop")}

    def withdraw(self, ticket):
        self._waiting.pop(ticket)[1].set()

    def drop(self, episode):
        assert not self._waiting

    def cancel(self):
        pass


@pytest.fixture
def played(tmp_path):
    (prompt,) = load_rows(tmp_path, TOKENIZER, [{"prompt": "6 times 7?"}], "grpo").train
    template = Template(TOKENIZER, RowSettings(), Reading(), [TOKENIZER.eos_token_id])

    def play_once(function, rollout, most_tokens=9999):
        with UserCalls() as calls, Endpoint("127.0.0.1", 0, "policy") as endpoint:

            async def agent(prompt, policy):
                return await calls.call(function, policy.opening, {}, policy)

            player = Player(agent, Chat(template, endpoint, most_tokens), timeout=60)
            return dict(play(player, [(prompt, 0)], False, rollout, lambda: None, print))[0]

    return play_once


def test_a_tool_call_that_went_through_the_client_keeps_its_sampled_ids(played):
    call = json.dumps({"name": "calculate", "arguments": {"b": 7, "a": 6, "operation": "*"}})
    first = f"<think>\nport\n</think>\n\n<tool_call>\n{call}\n</tool_call>"
    ending = played(openai_agent.agent, ScriptedRollout(first, "42"))
    asked, answered = ending.policy.turns
    seen = [*asked.context, *asked.ids]
    assert ending.cause is None and answered.context[: len(seen)].tolist() == seen
    assert "<tool_response>\n42\n</tool_response>" in TOKENIZER.decode(answered.context[len(seen) :])


def test_a_turn_that_the_client_gave_up_on_is_withdrawn_and_never_trained(played):
    withdrawn = threading.Event()

    def agent(messages, row, policy):
        with openai.OpenAI(base_url=policy.base_url, api_key=policy.api_key, max_retries=0) as client:
            with pytest.raises(openai.APITimeoutError):
                client.chat.completions.create(model="policy", messages=messages, timeout=2)
            assert withdrawn.wait(60)
            client.chat.completions.create(model="policy", messages=messages)

    ending = played(agent, ScriptedRollout(withdrawn, "seen"))
    assert ending.cause is None
    assert [TOKENIZER.decode(turn.ids) for turn in ending.policy.turns] == ["seen<|im_end|>"]


def test_a_program_that_fills_the_context_is_cut_off_and_has_not_failed(played):
    def agent(messages, row, policy):
        with openai.OpenAI(base_url=policy.base_url, api_key=policy.api_key) as client:
            for text in ("short", "long " * 200):
                client.chat.completions.create(model="policy", messages=[{"role": "user", "content": text}])

    ending = played(agent, ScriptedRollout("tide"), most_tokens=100)
    assert (ending.cause, ending.policy.ran_out, len(ending.policy.turns)) == (None, True, 1)
