import pytest

from mindspeed_rl_port.config.schema.rl import VERIFIER_NAMES
from mindspeed_rl_port.rewards import maths
from mindspeed_rl_port.rewards.forms import Answer, form_of
from mindspeed_rl_port.rewards.verifiers import BUILT_IN


@pytest.mark.parametrize(
    ("response", "label"),
    [
        ("18", "18"),
        ("9 * 2 = 18\n#### 18", "She sells 9 eggs at $2.\n#### 18"),
        ("It takes 3 days.\nA: 18", "18"),
        (r"So $\boxed{18}$ after 3 days.", "18"),
        (r"\boxed{\$1{,}000 \text{ dollars}}", "1000"),
        ("1,000", "1000"),
        ("A: 65960", "A: 65,960"),
        ("She makes $18.00.", "18"),
        ("-$5", "-5"),
        ("It takes 3-5", "5"),
        ("**Answer:** 18 eggs in 2 days", "18"),
        ("The final answer is: 9 * 2 = 18. That took 3 steps.", "18"),
        ("#### Step 1\nAdd 9 and 9.\n#### Result\nWe get 18.", "18"),
        ("<think>The answer is 3.</think><answer>18</answer>", "18"),
        ("1. Take 9.\n2. Double it to get 18.", "18"),
        (r"\boxed{\dfrac{1}{2}}", "0.5"),
        ("The answer is 5cm", "5"),
        ("\u7b54\u6848\u662f18\u4e2a", "18"),
        (" 57.", "57"),
        (" 57.\n\n", "57"),
        (" 57, because 57 is more than 23", "57"),
        ("The answer is  PARIS.", "Paris"),
        ("Answer: \u201cBob\u2019s cafe\u0301\u201d", "Bob's\u00a0caf\u00e9"),
        (r"\boxed{\text{B}}", "b"),
        (r"\boxed{2 \sqrt{3}}", r"2\sqrt{3}"),
    ],
)
def test_final_answer_accepts(response, label):
    assert BUILT_IN["final_answer"](response, label, {}) == 1.0


@pytest.mark.parametrize(
    ("response", "label"),
    [
        ("", "18"),
        ("", ""),
        ("180", "18"),
        ("18.5", "18"),
        ("-18", "18"),
        ("1,000", "1"),
        ("We had 18.\n#### 19", "18"),
        ("#### 9", "She sells 9 eggs.\n#### 18"),
        ("The answer is 18 or 19", "18"),
        (r"\boxed{18, 19}", "18"),
        (r"\boxed{2\sqrt{3}}", "2"),
        (r"\boxed{\sqrt{3}}", "3"),
        (r"\boxed{2^3}", "2"),
        (r"\boxed{2x}", "2"),
        (r"\boxed{1\frac{1}{2}}", "5.5"),
        ("5\u00b2", "52"),
        ("1/0", "0"),
        ("A: " + "27" * 5000, "5"),
        (" 23, not 57", "57"),
        ("Not Paris", "Paris"),
        ("10000000000000000001", "10000000000000000000"),
    ],
    ids=lambda text: text[:30],
)
def test_final_answer_rejects(response, label):
    assert BUILT_IN["final_answer"](response, label, {}) == 0.0


def framed(answer, between=""):
    return f"<think>Hm.</think>{between}<answer>It is \\boxed{{{answer}}}.</answer>"


@pytest.mark.parametrize(
    ("name", "response", "label", "value"),
    [
        ("base_acc", framed(r"\frac{1}{2}"), "0.5", 1),
        ("base_acc", framed("3"), "0.5", 0),
        ("base_acc", r"\boxed{0.5}", "0.5", 0),
        ("math_verify_reward", framed(r"\sqrt{8}"), r"2\sqrt{2}", 1),
        ("math_verify_reward", framed("2") + " Done.", "2", 0),
        ("math_17k_acc", r"\boxed{1}, no: \boxed{x + 1}", "1+x", 1),
        ("math_17k_acc", "2", "2", 0),
        ("acc_for_ppo", r"\boxed{18.0}", "9 * 2\n#### 18", 1),
        ("acc_for_ppo", r"\boxed{18", "18", 0),
        ("acc_for_dapo", "Answer: 3\nANSWER: $1,000$ dollars", "1000", 1),
        ("acc_for_dapo", r"Answer: x = \boxed{\frac12}", r"\frac{1}{2}", 1),
        ("acc_for_dapo", "Answer: 0.5", r"\frac{1}{2}", -1),
        ("acc_for_dapo", "Answer: 3\n" + "x" * 300, "3", -1),
        ("retool_reward", r"\boxed{3}", "3", 1),
        ("retool_reward", r"\boxed{3.0}", "3", -1),
        ("retool_reward", r"\boxed{3}" + "x" * 100, "3", -1),
        ("acc", r"\boxed{3}", "3", 1),
        ("acc", "3", "3", -1),
        ("acc", r"\boxed{}", "3", -1),
        ("format", "<think>a</think>\n<answer>b</answer>", "", 1),
        ("format", "<answer>b</answer><think>a</think>", "", 0),
        ("format", framed("1", between="Well."), "", 0),
        ("strict_format", framed("1", between="Well."), "", 1),
        ("strict_format", framed("1", between="</think>"), "", -0.5),
        ("strict_format", "<think>a</think><answer>b</answer>", "", -0.5),
        ("step", "Just 3.5 - 1.", "", 0),
        ("step", "Step 1: add.\n- carry", "", 2 / 3),
        ("step", "First, add.\n1. a\n2. b\nFinally, stop.", "", 1),
    ],
)
def test_named_verifier_values(name, response, label, value):
    assert BUILT_IN[name](response, label, {}) == value


def test_acc_tells_wrong_from_undecided():
    maths.equivalent(r"\sqrt{4}", "3")  # The parser's slow first use is not what is tested.
    assert BUILT_IN["acc"](r"\boxed{4}", "3", {}) == -0.5
    assert BUILT_IN["acc"](r"\boxed{\frac{?}}", "3", {}) == -0.5
    assert BUILT_IN["acc"](r"\boxed{9^{9^{9^9}}}", "3", {}) == 0


def test_the_config_accepts_exactly_the_built_in_names():
    assert set(BUILT_IN) == set(VERIFIER_NAMES)


@pytest.mark.parametrize(
    ("box", "rounds", "score"), [(3, 0, 1), (3, 4, 1), (4, 0, -1), (4, 3, -0.7), (4, 10, 0), (4, 25, 0)]
)
def test_retool_gives_a_wrong_answer_credit_for_its_rounds(box, rounds, score):
    form = form_of("retool_reward", BUILT_IN["retool_reward"])
    assert form.call([Answer(rf"\boxed{{{box}}}", "3", tool_rounds=rounds)], {}) == pytest.approx(score)
    assert not form.traits.overridden
