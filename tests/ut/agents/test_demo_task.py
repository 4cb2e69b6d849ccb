"""The task of `make demo-agent`: its rows, its tool and its two presets."""

import json
import re
from collections import Counter
from statistics import mode

import pytest

from mindspeed_rl_port.agents.chat_log import ChatLog
from mindspeed_rl_port.agents.episode import Episode
from mindspeed_rl_port.agents.policy import Exchange
from mindspeed_rl_port.config.load import load_config
from mindspeed_rl_port.config.user_code import load_function
from mindspeed_rl_port.loops.evaluation import shown_row
from mindspeed_rl_port.rewards.plain import final_answer
from tests.support.paths import ROOT
from tests.support.tool_loop import Script, calling, play_all, results_of, tool_loop

TASK = ROOT / "examples/orders.py"
COLUMNS = ("customer", "item", "city", "price")


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    load_function(f"{TASK}:write_rows")(folder := tmp_path_factory.mktemp("orders"), seed=1)
    return {path.stem: list(map(json.loads, path.read_text().splitlines())) for path in folder.iterdir()}


@pytest.fixture(scope="module")
def agent():
    with tool_loop(tools=[f"{TASK}:look_up"]) as loop:
        yield loop


def order_of(row):
    return int(re.search(r"\d+", row.get("question") or row["messages"][0]["content"])[0])


def test_no_order_is_in_two_rows_and_no_guess_does_well(rows):
    orders = [order_of(row) for part in rows.values() for row in part]
    assert len(set(orders)) == len(orders)
    answers = [row["answer"] for row in rows["train"]]
    guesses = [mode(answers[kind :: len(COLUMNS)]) for kind in range(len(COLUMNS))]
    assert sum(row["answer"] in guesses for row in rows["test"]) < len(rows["test"]) / 4


def test_one_column_alone_earns_each_questions_reward(rows, agent):
    for number, row in enumerate(rows["test"]):
        calls = [("look_up", {"order": order_of(row), "column": column}) for column in COLUMNS]
        rewards = [final_answer(result, row["answer"], row) for result in results_of(agent, *calls)]
        assert rewards == [column == COLUMNS[number % len(COLUMNS)] for column in COLUMNS]


def test_traces_are_true_to_the_tool_and_favour_no_column(rows, agent):
    requests = Counter()
    for row in rows["traces"]:
        request, asking, result, answer = row["messages"]
        call = asking["tool_calls"][0]["function"]
        play_all(agent, script := Script(calling((call["name"], call["arguments"]))))
        assert script.results == [result["content"]] == [answer["content"]]
        assert script.tools == row["tools"] and call["arguments"]["order"] == order_of(row)
        requests[re.sub(r"\d+", "", request["content"]), call["arguments"]["column"]] += 1
    assert len(requests) == len(COLUMNS) and len(set(requests.values())) == 1


def test_rl_starts_from_the_sft_of_its_own_seed(monkeypatch):
    monkeypatch.chdir(ROOT)
    folders = set()
    for seed in (1, 2):
        sft, grpo = (
            load_config(f"{stage}_smollm2_135m_agent_cpu", overrides=[f"megatron_training.seed={seed}"])
            for stage in ("sft", "grpo")
        )
        assert grpo.actor.load == f"{sft.run.save}/hf" and grpo.data.prompt_type == sft.data.prompt_type
        folders |= {sft.run.save, grpo.run.save}
    assert len(folders) == 4


def test_the_table_of_answers_shows_the_question_and_the_calls():
    reply, _ = calling(("look_up", {"order": 482, "column": "city"}))
    messages = [{"role": "system", "content": "Long."}, {"role": "user", "content": "Which\ncity?"}]
    exchanges = [Exchange(None, messages, reply.message), Exchange(None, answer={"content": "Lima"})]
    episode = Episode(0, Script().prompt, (), "Lima", 1.0, chat_log=ChatLog(exchanges, {}, None))
    assert shown_row(episode, None) == ("Which city?", "look_up(order=482, column='city') -> Lima", 1.0)
