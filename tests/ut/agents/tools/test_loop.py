"""The tool loop over plain functions. The policy is a scripted stand-in."""

import asyncio
import sys
import threading
from dataclasses import dataclass
from enum import Enum
from functools import partial

import numpy as np
import pytest
from pydantic import Field
from transformers.utils import get_json_schema

from mindspeed_rl_port.agents.failures import ContextFullError, EpisodeError
from mindspeed_rl_port.agents.tools.functions import Signature
from mindspeed_rl_port.agents.tools.results import as_text
from mindspeed_rl_port.agents.tools.tool import ToolError
from mindspeed_rl_port.errors import UserError
from tests.support.tool_loop import PATIENCE_SECONDS, Script, calling, play_all, results_of, tool_loop

ACTIONS = {}  # by name, what `act` does in the current test
ADD = ("add", {"a": 1, "b": 2})


class Unit(Enum):
    METRE = "m"


@dataclass
class Point:
    x: int


def add(a: int, b: int, unit: Unit = None) -> str:
    """Adds.

    Args:
        a: One number.
        b: Another.
        unit: Of both.
    """
    return f"{a + b} {unit.name}" if unit else a + b


async def echo(function: str | list[int]) -> str:
    """Repeats.

    Args:
        function: Named like a parameter of what calls it.
    """
    await asyncio.sleep(0)
    return function


def act(name: str) -> str:
    """Does what the test says.

    Args:
        name: The action.
    """
    return ACTIONS[name]()


def action(name, work):
    ACTIONS[name] = work
    return "act", {"name": name}


def throw(error):
    raise error


def test_results_answer_their_calls_until_the_model_makes_none():
    script = Script(first := calling(ADD, ("echo", {"function": "你好"})), second := calling(ADD))
    with tool_loop(add, echo, max_total_response_length=999) as agent:
        assert play_all(agent, script) == [None]
    assert script.asked[-1] == [
        {"role": "user", "content": "Go."},
        first[0].message,
        {"role": "tool", "content": "3", "name": "add", "tool_call_id": "call_0"},
        {"role": "tool", "content": "你好", "name": "echo", "tool_call_id": "call_1"},
        second[0].message,
        {"role": "tool", "content": "3", "name": "add", "tool_call_id": "call_0"},
    ]
    assert script.tools == [get_json_schema(add), get_json_schema(echo)]
    assert script.counts == {"tool_rounds": 2, "tool_calls": 3, "tool_errors": 0}
    assert script.response_budget == 999


def test_a_rows_schema_rewords_a_tool_and_one_without_a_tool_is_named_once():
    own, notes = (
        [{"name": "fly"}, {"type": "function", "function": {"name": "add", "description": "Sums."}}],
        [],
    )
    with tool_loop(add, echo, notes=notes) as agent:
        play_all(agent, script := Script(tools=own), Script(tools=own))
    assert script.tools == [own[1], get_json_schema(echo)]
    assert len(notes) == 1 and notes[0].startswith("line 1 has a schema for 'fly'")


@pytest.mark.parametrize(("max_prompt_length", "count"), [(9, 1), (10, 0)])
def test_schemas_that_take_room_from_the_replies_are_named_once(max_prompt_length, count):
    with tool_loop(add, notes=(notes := []), max_prompt_length=max_prompt_length) as agent:
        play_all(agent, Script(), Script())
    assert ["a prompt has 9 tokens" in note for note in notes] == [True] * count


def test_arguments_arrive_in_the_types_of_their_hints():
    calls = [("add", {"a": "1", "b": 2.0}), ("add", ADD[1] | {"unit": "m"}), ("add", ADD[1] | {"unit": None})]
    with tool_loop(add, echo) as agent:
        assert results_of(agent, *calls, ("echo", {"function": 441})) == ["3", "3 METRE", "3", "441"]


def test_the_models_mistakes_and_a_tools_own_errors_go_back_as_text():
    cases = [
        (("sum", {}), "Error: there is no tool 'sum'. The tools are: add, act."),
        (("add", [1, 2]), "the arguments must be a JSON object"),
        (
            ("add", {"a": 1, "c": 2}),
            "'b' is missing; there is no argument 'c'. The arguments are: a, b, unit.",
        ),
        (("add", {"a": "one", "b": 2}), "'a': Input should be a valid integer"),
        (action("divide", lambda: 1 / 0), "Error: ZeroDivisionError: division by zero"),
        (action("exit", partial(sys.exit, 3)), "SystemExit(3)"),
        (action("next", partial(next, iter([]))), "StopIteration"),
        (action("slow code", partial(throw, TimeoutError("too slow"))), "Error: TimeoutError: too slow"),
        (action("own words", partial(throw, ToolError("No such city."))), "No such city."),
    ]
    script, notes = Script(calling(*(call for call, _ in cases), malformed=["it is no JSON."])), []
    with tool_loop(add, act, notes=notes) as agent:
        assert play_all(agent, script) == [None]
    for (_, expected), result in zip(cases, script.results[:-1], strict=True):
        assert expected in result
    assert script.asked[-1][-1] == {"role": "tool", "content": "Error: it is no JSON."}
    assert script.counts == {"tool_rounds": 1, "tool_calls": 10, "tool_errors": 10}
    assert len(notes) == 1 and "The tool 'act' raised" in notes[0]


def test_rounds_of_malformed_calls_are_limited_but_earn_no_credit():
    script = Script(*[calling(malformed=["it is no JSON."])] * 9)
    with tool_loop(add, max_tool_calls=2) as agent:
        play_all(agent, script)
    assert len(script.asked) == 3
    assert script.counts == {"tool_rounds": 0, "tool_calls": 2, "tool_errors": 2}


def test_calls_that_are_cut_off_or_over_a_limit_do_not_run():
    ran = []
    kept, dropped, late, cut = (action(name, partial(ran.append, name)) for name in "kdlc")
    limited, cut_off = (
        Script(calling(kept, dropped), calling(late)),
        Script(calling(cut, finish_reason="length")),
    )
    with tool_loop(act, max_tool_calls=1, max_parallel_calls=1) as agent:
        assert play_all(agent, limited, cut_off) == [None, None]
    assert ran == ["k"] and len(cut_off.asked) == 1
    assert limited.results == ["None", "Error: this call was not run, since a reply may make at most 1."]


def test_results_that_do_not_fit_end_the_episode_and_are_no_round():
    full, overlong_prompt = Script(calling(ADD), ContextFullError()), Script(error := ContextFullError())
    with tool_loop(add) as agent:
        assert play_all(agent, full, overlong_prompt) == [None, error]
    assert full.counts["tool_rounds"] == 0


@pytest.mark.parametrize(
    ("side", "limit", "expected"),
    [
        ("left", 4, "一二三四...(truncated)"),
        ("right", 4, "(truncated)...四五六七"),
        ("middle", 5, "一二...(truncated)...六七"),
        ("middle", 1, "...(truncated)..."),
        ("middle", 7, "一二三四五六七"),
    ],
)
def test_a_long_result_is_cut_as_in_mindspeed_rl(side, limit, expected):
    with tool_loop(echo, max_tool_response_length=limit, tool_response_truncate_side=side) as agent:
        assert results_of(agent, ("echo", {"function": "一二三四五六七"})) == [expected]


@pytest.mark.parametrize(
    ("result", "text"),
    [
        ({"城": [np.int64(1), None, Point(2)]}, '{"城": [1, null, {"x": 2}]}'),
        ([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}], "a\nb"),
        ([{"type": "image", "title": "a"}], '[{"type": "image", "title": "a"}]'),
        ([], "[]"),
        pytest.param(np.arange(2000), str(list(range(2000))), id="a long array"),
        (b"a\xff", "a\ufffd"),
        (np.float32(0.5), "0.5"),
    ],
)
def test_a_result_that_is_not_text_is_written_out(result, text):
    assert as_text(result) == text


def test_an_image_fails_the_episode_and_half_a_character_does_not():
    with tool_loop(act) as agent:
        assert results_of(agent, action("half", lambda: "a\ud83d")) == ["a?"]
        with pytest.raises(EpisodeError, match="image content, and the model reads only text"):
            results_of(agent, action("image", lambda: [{"type": "image", "image": object()}]))
        with pytest.raises(EpisodeError, match=r"returned a map\. Return a list"):
            results_of(agent, action("lazy", lambda: map(str, [1])))


def test_calls_run_at_once_up_to_a_limit_that_episodes_share_and_tools_do_not():
    three = threading.Barrier(3, timeout=PATIENCE_SECONDS)
    running, seen = [], []

    def work():
        running.append(1)
        three.wait()
        seen.append(len(running))
        three.wait()
        running.pop()
        return "met"

    with tool_loop(act, tool_concurrency=3) as agent:
        for _ in range(2):  # each batch has its own event loop
            scripts = [Script(calling(*[action("meet", work)] * 2)) for _ in range(6)]
            assert play_all(agent, *scripts) == [None] * 6
            assert [script.results for script in scripts] == [["met", "met"]] * 6
    assert set(seen) == {3}


def test_a_full_tool_leaves_other_tools_free():
    release = threading.Event()

    class Releasing(Script):
        async def reply(self, messages, tools):
            if self.asked:
                release.set()
            return await super().reply(messages, tools)

    blocked = Script(calling(action("wait", partial(release.wait, PATIENCE_SECONDS))))
    with tool_loop(act, add, tool_concurrency=1) as agent:
        assert play_all(agent, blocked, Releasing(calling(ADD))) == [None, None]
    assert blocked.results == ["True"]


def test_a_call_that_hangs_fails_its_episode_and_gives_up_its_place():
    release = threading.Event()
    hung, queued = (
        Script(calling(action("hang", release.wait))),
        Script(calling(action("fine", lambda: "ok"))),
    )
    with tool_loop(act, tool_concurrency=1, tool_timeout=1) as agent:
        failure, reward = play_all(agent, hung, queued)
    release.set()
    assert isinstance(failure, EpisodeError) and "'act' did not answer within 1 seconds" in str(failure)
    assert (reward, queued.results) == (None, ["ok"])


def with_field(a: int = Field(3)): ...


def no_hint(a):
    """Text.

    Args:
        a: A number.
    """


def no_docstring(a: int): ...


def undescribed(a: int):
    """Text."""


def variadic(**options: int):
    """Text."""


def unknown_hint(a: "Missing"):  # noqa: F821
    """Text."""


def generator():
    """Text."""
    yield


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (no_hint, "Argument a is missing a type hint"),
        (no_docstring, "no docstring"),
        (undescribed, "no description for the argument 'a'"),
        (variadic, r"`\*\*options: int` does not allow"),
        (unknown_hint, "'Missing' is not defined"),
        (generator, "it yields"),
        (with_field, "`a` would get pydantic's Field"),
        (Point, "belongs in rl_config.environment"),
        (partial(add, 1), "no name of its own"),
    ],
)
def test_a_function_that_cannot_be_described_is_refused_with_an_example(function, problem):
    with pytest.raises(UserError, match=f"^here cannot be a tool: .*{problem}.*Write a tool like this"):
        Signature(function, "here")


def test_two_tools_of_one_name_are_refused(tmp_path):
    (tmp_path / "other.py").write_text('def add():\n    """Text."""')
    specs = [f"{__name__}:add", f"{tmp_path}/other.py:add"]
    with pytest.raises(UserError, match="Two tools are called 'add'"), tool_loop(tools=specs):
        pass


def test_a_key_in_a_tools_exception_reaches_neither_the_model_nor_the_logs(monkeypatch):
    monkeypatch.setenv("SEARCH_API_KEY", "correct+horse")
    monkeypatch.setenv("SEARCH_HOST", "search.example")
    url, shown = "search.example/?key=correct%2Bhorse", "search.example/?key=${SEARCH_API_KEY}"
    with tool_loop(act, notes=(notes := [])) as agent:
        refused = action("refused", partial(throw, ValueError(url)))
        assert results_of(agent, refused) == [f"Error: ValueError: {shown}"] and shown in notes[0]
        with pytest.raises(EpisodeError) as failure:
            results_of(agent, action("down", partial(throw, ConnectionError("Bearer correct+horse"))))
    assert str(failure.value).endswith("Bearer ${SEARCH_API_KEY}")
