"""Reward functions are called as verl and TRL call them, and never against their parameters' names."""

import asyncio
import math
from functools import partial, wraps

import numpy as np
import pytest
import torch

from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.rewards.forms import Answer, form_of
from mindspeed_rl_port.rewards.outcomes import returned
from tests.support.grading import grader_of, rewards, scores

ASKED = [{"role": "user", "content": "2+2?"}]
VERL_ROW = {
    "prompt": ASKED,
    "data_source": "openai/gsm8k",
    "reward_model": {"style": "rule", "ground_truth": {"target": 4}},
    "extra_info": {"index": 7},
}


def answer(response, row=VERL_ROW):
    messages = [*ASKED, {"role": "assistant", "content": response}]
    return Answer(response, "4", row, "<user>2+2?<bot>", messages, "length", [5, 6, 7], "train", (3, 10))


def call(function, *answers):
    return form_of("f", function).call(answers or [answer("four")], {})


def test_ours_gets_the_keywords_that_it_names_and_no_others():
    assert call(lambda text, answer, problem, **more: (text, answer, problem, more)) == (
        "four",
        "4",
        VERL_ROW,
        {},
    )

    def asks(response, label, row, num_tokens, *, prompt, messages, finish_reason=None, scale=2):
        return num_tokens, prompt, messages, finish_reason, scale

    assert call(asks) == (3, "<user>2+2?<bot>", answer("four").messages, "length", 2)
    assert call(partial(asks, prompt="mine"))[1] == "mine"
    assert call(lambda *arguments: arguments) == ("four", "4", VERL_ROW)
    assert call(lambda solution_str, label, row: (solution_str, label)) == ("four", "4")
    assert call(lambda solution_str, ground_truth, row=None: row) == VERL_ROW
    assert call(lambda model_output, output, prompt_data: output) == call(
        lambda text, gold_response, r: gold_response
    )
    assert call(lambda solution_str, ground_truth, extra_info: extra_info, answer("a", {"id": 1})) == {
        "id": 1
    }
    assert form_of("f", lambda a, b, c, num_tokens=512, prompt=None: 0).traits.overridden == ("num_tokens",)


def test_verls_gets_its_four_arguments_by_name():
    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        return data_source, solution_str, ground_truth, extra_info

    @wraps(compute_score)
    def decorated(*arguments, **named):
        return compute_score(*arguments, **named)

    assert call(compute_score) == call(decorated) == ("openai/gsm8k", "four", {"target": 4}, {"index": 7})
    assert call(compute_score, answer("four", {"answer": 4})) == ("train", "four", "4", {})
    as_cells = {"reward_model": '{"ground_truth": [4]}', "extra_info": '{"index": 7}'}
    assert call(compute_score, answer("four", as_cells))[2:] == ([4], {"index": 7})
    assert call(lambda solution_str, ground_truth, method="strict": method) == "strict"
    assert call(lambda ground_truth, solution_str, **kwargs: set(kwargs)) == {"data_source", "extra_info"}
    batch = call(
        lambda data_sources, solution_strs, ground_truths, extra_infos: solution_strs, *map(answer, "ab")
    )
    assert batch == ["a", "b"]


def test_trls_gets_lists_in_the_shape_of_the_rows_prompt():
    def reward(completions, **kwargs):
        return {"completions": completions, **kwargs}

    given = call(reward, *map(answer, "ab"))
    assert given["completions"] == [[{"role": "assistant", "content": text}] for text in "ab"]
    assert (given["prompts"], given["completion_ids"]) == ([ASKED] * 2, [[5, 6, 7]] * 2)
    assert given["extra_info"] == [{"index": 7}] * 2 and "prompt" not in given
    assert (given["trainer_state"].global_step, given["trainer_state"].max_steps) == (3, 10)
    plain = answer("a", {"prompt": "2+2?", "completions": "a column"})._replace(columns=["level"])
    assert call(lambda prompts, completions, level=None: (prompts, completions, level), plain) == (
        ["2+2?"],
        ["a"],
        [None],
    )


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda label, response, row: 0, "the response as its `label`"),
        (lambda prompt, completion, answer: 0, "the response as its `prompt`"),
        (lambda question, answer, solution: 0, "the response as its `question`"),
        (lambda data_source, solution, ground_truth, extra_info=None: 0, "as its `data_source`"),
        (lambda queries, prompts, labels: 0, "as its `queries`"),
        (lambda queue, sequences, answers: 0, "as its `queue`"),
        (lambda response, row, label: 0, "the label as its `row`"),
        (lambda response, label, prompt: 0, "the row as its `prompt`"),
        (lambda completion, test_cases, continuous=False: 0, "the row as its `continuous`"),
        (lambda prompt_text, completion_text, answer: 0, "as its `prompt_text`"),
        (lambda ds, solution, answer, extra_info=None: 0, "verl's `extra_info`"),
        (lambda response, label, row, tokenizer: 0, "tokenizer"),
        (lambda data_source, solution_str, ground_truth, sandbox_url: 0, "sandbox_url"),
        (lambda completions, /: 0, "completions"),
        (lambda **kwargs: 0, "three arguments"),
    ],
)
def test_a_function_whose_names_contradict_its_arguments_is_refused(function, message):
    with pytest.raises(UserError, match=f"{message}.*Write f"):
        form_of("f", function)


def test_a_factory_is_refused_and_an_async_object_is_known():
    def factory(max_len: int, low: float = 0, high: float = 1): ...

    class Judge:
        async def __call__(self, response, label, row):
            return 1

    with pytest.raises(UserError, match="as its `max_len`"):
        form_of("f", factory)
    assert form_of("f", Judge()).traits.is_async and asyncio.run(call(Judge())) == 1


def test_what_a_function_may_return():
    ours, trls = form_of("f", lambda response, label, row: 0), form_of("f", lambda completions: 0)

    def outcome(value):
        return returned(value, ours, 1, {})[0]

    assert [outcome(v).score for v in (True, np.float32(0.5), torch.tensor(2), None)] == [1, 0.5, 2, None]
    found = outcome({"score": -1, "acc": np.False_, "pred": "17", "skipped": None})
    assert (found.score, found.extras) == (-1, {"acc": 0, "pred": "17"})
    assert outcome({"score": None}).score is None
    for wrong in ({"reward": 1}, {"score": "1"}, (1, "why"), [1], math.inf, math.nan):
        assert math.isnan(outcome(wrong).score) and "returned" in outcome(wrong).cause
    for scores_of_two in ([1, None], np.array([1, np.nan]), torch.tensor([1, torch.nan])):
        assert [each.score for each in returned(scores_of_two, trls, 2, {})] == [1, None]
    for wrong in ([1], 1.0, None):
        assert all("not a list of 2" in each.cause for each in returned(wrong, trls, 2, {}))


def test_trls_own_rewards_give_what_they_give_when_called_directly(tmp_path):
    from trl import rewards as trl

    (tmp_path / "made.py").write_text(
        "from trl import rewards\n"
        "overlong = rewards.get_soft_overlong_punishment(4, 2)\n"
        "repeats = rewards.get_repetition_penalty_reward(1)\n"
        "cosine = rewards.get_cosine_scaled_reward(8)\n"
    )
    plain = ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")
    functions = {f"trl.rewards:{name}": getattr(trl, name) for name in plain} | {
        f"{tmp_path}/made.py:overlong": trl.get_soft_overlong_punishment(4, 2),
        f"{tmp_path}/made.py:repeats": trl.get_repetition_penalty_reward(1),
        f"{tmp_path}/made.py:cosine": trl.get_cosine_scaled_reward(8),
    }
    texts = [r"<think>So.</think>\boxed{0.5}", r"\boxed{\frac12}", r"<think></think>\boxed{3}"]
    ids, completions = [[1, 2], [1, 1, 2], [1] * 5], [[{"role": "assistant", "content": t}] for t in texts]
    with grader_of(list(functions), parallel=1) as grader:
        with pytest.raises(UserError, match=r"`solution` asks for a column.*has answer, question"):
            grader.expect_columns({"question", "answer"})
        # A prompt that is text gets messages too, since these functions' annotations ask for them.
        for row in ({"prompt": ASKED, "solution": r"$\frac{1}{2}$"}, {"prompt": "?", "solution": "none"}):
            grades = grader.grades(
                grader.submit([Answer(t, row=row, ids=i) for t, i in zip(texts, ids, strict=True)])
            )
            given = {"completions": completions, "completion_ids": ids, "solution": [row["solution"]] * 3}
            expected = {name: function(**given) for name, function in functions.items()}
            assert {name: scores(grades, name) for name in functions} == expected
            totals = [sum(filter(None, each)) for each in zip(*expected.values(), strict=True)]
            assert rewards(grades) == pytest.approx(totals)
    assert expected["trl.rewards:accuracy_reward"] == [None] * 3
    assert grades[0].outcomes["trl.rewards:accuracy_reward"].extras["gold_parsed"] == "[unparseable]"
