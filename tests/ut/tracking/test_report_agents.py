"""The report of a run with an agent: conversations, curves and warnings."""

import html
import re

import pytest

from tests.support.report_pages import page_of, write_rows, write_run

METRICS = {"grpo/score/mean": 0.5, "turns/mean": 2, "tool_calls/mean": 1, "tool_errors/ratio": 0}
QUESTION = {"role": "user", "content": "6*7?"}
CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "mul", "arguments": {}}}]}
RESULT = {"role": "tool", "name": "mul", "content": "42"}
FINAL = {"role": "assistant", "content": "It is 42."}


def turn(text, context, ids, before, **fields):
    return {"text": text, "prompt_ids": context, "response_ids": ids, "messages_before": before, **fields}


def page_with(folder, messages, turns, file="rollouts/iter_0000001.jsonl", **fields):
    write_run(folder, [METRICS])
    row = {"group": 0, "prompt": "q", "response": "last", "reward": 1, "messages": messages, "turns": turns}
    write_rows(folder / file, [row | fields])
    return page_of(folder)


def marked(page):
    return [html.unescape(text) for text in re.findall(r"<pre><mark>(.*?)</mark>", page.source, re.DOTALL)]


def test_only_sampled_text_is_marked(tmp_path):
    turns = [turn("<call>", [1], [2, 3], 1), turn("It is 42.<eos>", [1, 2, 3, 4], [5], 3)]
    page = page_with(tmp_path, [QUESTION, CALL, RESULT, FINAL], turns, tool_calls=2, tool_errors=1)
    assert page.between("Group 0", "Details") == (
        "1 answer|Prompt|q|Reward|1|2 turns|2 tool calls|1 tool error|1 opening message|user|6*7?|"
        "assistant|Turn 1, 2 tokens|<call>|tool mul|42|assistant|Turn 2, 1 token|It is 42.<eos>"
    )
    assert marked(page) == ["<call>", "It is 42.<eos>"] and "Those tokens are trained" in page.text


def test_forked_turns_are_marked_and_what_took_their_place_is_not(tmp_path):
    turns = [
        turn("<think>Hm.</think><call>", [1], [9, 2], 1),
        turn("discarded", [1], [8], 1, finish_reason="length"),
        turn("Yes.", [1, 7], [6], None, messages=[QUESTION, {"role": "user", "content": "Is it hard?"}]),
        turn("It is 42.", [1, 2, 4], [5], 3),
    ]
    page = page_with(tmp_path, [QUESTION, CALL, RESULT, FINAL], turns)
    assert page.between("6*7?", "Details") == (
        "assistant|Turn 1, 2 tokens|Forked|<think>Hm.</think><call>|"
        "assistant|Turn 2, 1 token|Forked|Cut off|discarded|"
        "user|In a conversation of its own|Is it hard?|"
        "assistant|Turn 3, 1 token|In a conversation of its own|Yes.|"
        'assistant|{"name": "mul", "arguments": {}}|tool mul|42|assistant|Turn 4, 1 token|It is 42.'
    )
    assert marked(page) == [one["text"] for one in turns]


@pytest.mark.parametrize("file", ["eval/iter_0000001.jsonl", "rollouts/failed_0000001.jsonl"])
def test_held_out_and_failed_episodes_are_conversations_but_are_not_called_trained(tmp_path, file):
    page = page_with(tmp_path, [QUESTION, FINAL], [turn("42", [1], [2], 1)], file, greedy=True, cause="down")
    assert set(marked(page)) == {"42"} and "are trained" not in page.text


def test_text_stays_text_and_a_long_episode_is_bounded(tmp_path):
    odd = "</mark></pre><script>x</script>\x1b\u202e"
    messages = [{"role": odd, "name": odd, "content": odd + "y" * 10**4}] * 400
    turns = [turn(f"{n} {odd}", [0] * (2 * n + 1), [0], 2 * n + 1) for n in range(200)]
    page = page_with(tmp_path, messages, turns)
    assert "script" not in page.tags and not {"\x1b", "\u202e"} & set(page.source)
    assert marked(page)[-1] == r"199 </mark></pre><script>x</script>\x1b\u202e"
    assert "|200 turns|" in page.text and "|[... 369 messages ...]|" in page.text
    assert len(page.source) < 10**5


@pytest.mark.parametrize("turns", [[], 3, [None], [{}], [{"messages_before": 9, "response_ids": 1}]])
def test_a_row_without_whole_turns_is_still_shown(tmp_path, turns):
    assert "|Reward|1|" in page_with(tmp_path, [QUESTION, None], turns).text


def test_an_agents_curves_have_charts_of_their_own(tmp_path):
    held_out = {"eval/score": 0.5, "eval/turns": 3, "eval/tool_calls": 2}
    page = page_of(write_run(tmp_path, [METRICS | held_out | {"tool_call_num/max": 4}] * 2))
    legends = {title: [t for t in chart.legend if "/" in t] for title, chart in page.charts.items()}
    assert legends == {
        "Reward": ["grpo/score/mean"],
        "Evaluation": ["eval/score"],
        "Turns per episode": ["eval/turns", "turns/mean"],
        "Tool calls per episode": ["eval/tool_calls", "tool_calls/mean"],
        "Rounds of tool calls": ["tool_call_num/max"],
        "Tool errors": ["tool_errors/ratio"],
    }


@pytest.mark.parametrize(
    ("symptom", "switch", "warning"),
    [
        ({}, "tools", None),
        ({"tool_calls/mean": 0}, "agent", None),
        ({"tool_calls/mean": 0}, "tools", "No episode calls a tool"),
        ({"tool_errors/ratio": 0.75}, "tools", "Most tool calls end in an error: 75%"),
        ({"reward/failed_ratio": 0.5}, "agent", "50% of the episodes failed"),
        ({"response_length/clip_ratio": 1}, "agent", "max_total_response_length"),
        (
            {"response_length/clip_ratio": 1},
            "tools",
            "schemas take a prompt past rl_config.max_prompt_length",
        ),
    ],
)
def test_warnings_speak_of_episodes_and_tools(tmp_path, symptom, switch, warning):
    page = page_of(write_run(tmp_path, [METRICS | symptom], rl_config={switch: "mine.py:f"}))
    assert page.text.count("Warning, ") == bool(warning) and (warning or "") in page.text
