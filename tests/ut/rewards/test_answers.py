"""The ways in which models set out an answer, and those that must not be paid. Every text here is made up."""
# ruff: noqa: RUF001

import runpy
from decimal import Decimal

import pytest

from mindspeed_rl_port.rewards import maths, plain, shape
from mindspeed_rl_port.rewards.plain import final_answer
from tests.support.paths import ROOT

EXAMPLE = runpy.run_path(str(ROOT / "examples" / "gsm8k_agreement.py"))
WORKING = "Mia packs 6 * 4 = <<6*4=24>>24 buns.\nTo get the answer, sell them: 24 * 52 = 1248\nA: "
NUMBERS = ["1248", "-7", "0.25", "1,200,000"]
NO_ANSWER = {
    plain.final_answer: 0,
    maths.boxed_accuracy: 0,
    maths.framed_accuracy: 0,
    maths.graded_accuracy: -1,
    maths.answer_line_accuracy: -1,
    maths.retool_reward: -1,
}


def paid_labels(solution):
    return [
        label for label in [*NUMBERS, "3", "12", "19", "24", "12345"] if final_answer(solution, label, {})
    ]


@pytest.mark.parametrize("form", EXAMPLE["FORMS"])
def test_each_form_pays_its_own_number_and_no_other(form):
    for number in NUMBERS:
        assert paid_labels(EXAMPLE["rewritten"](WORKING + number, form)) == [number]


@pytest.mark.parametrize("spelling", EXAMPLE["SPELLINGS"])
def test_each_spelling_pays_its_own_number_and_no_other(spelling):
    for number in NUMBERS:
        spelled = EXAMPLE["SPELLINGS"][spelling](Decimal(number.replace(",", "")))
        for form in EXAMPLE["SPELLED_IN"]:
            assert paid_labels(form.replace("@", spelled)) == [number], spelled


@pytest.mark.parametrize("form", EXAMPLE["UNPAID"])
def test_a_hedged_or_unfinished_answer_pays_no_number(form):
    for number in NUMBERS:
        assert paid_labels(EXAMPLE["rewritten"](WORKING + number, form)) == []


RIGHT = [
    ("2.5e-3", "0.0025"),
    ("Answer: 0.0025", "2.5e-3"),
    ("It is 2.5 × 10⁻³ m.", "0.0025"),
    (r"\boxed{10^{3}}", "1000"),
    (r"\boxed{1\frac{1}{2}}", "1.5"),
    ("Answer: 1½ cups", "3/2"),
    ("Answer: -2 1/4", "-2.25"),
    (r"\boxed{-\frac12}", "-0.5"),
    (r"\boxed{- 5}", "-5"),
    ("The answer is –5.", "-5"),
    ("Answer: -\\$5", "-5"),
    ("Answer: negative 5", "-5"),
    ("Answer: +5", "5"),
    (r"\boxed{10,\!000}", "10000"),
    (r"\boxed{10\,000}", "10000"),
    ("Answer: $1.8 million", "1800000"),
    ("答案是3万元", "30000"),
    ("The answer is forty-two apples.", "42"),
    ("Answer: 5th", "5"),
    ("Answer: 5m", "5"),
    ("Answer: Rs. 500", "500"),
    ("The answer is [[18]]", "18"),
    ("The answer is (18).", "18"),
    ("The answer is <b>18</b>!", "18"),
    ("The answer is *18*.", "18"),
    ("The answer is _18_.", "18"),
    ("The answer is <18>", "18"),
    ("The answer is 18<|im_end|>", "18"),
    ("Answer: 18 - that is all.", "18"),
    ("Answer: 18 (9 * 2)", "18"),
    ("Answer: 18 (since 9 * 2 = 18, less 0)", "18"),
    ("Answer: 18 = 9 * 2", "18"),
    ("Answer: 18 eggs, which is 3 more than Bob has", "18"),
    ("Answer: x = 18, y = 3", "18"),
    ("Answer (in dollars): 18\nI used 3 steps.", "18"),
    ("Answer: After 3 days she has 18.", "18"),
    ("Answer:\r\n\r\n18\r\n", "18"),
    ("Answer:\n\\[\n\\begin{aligned}\nx &= 9 \\times 2 \\\\\n&= 18\n\\end{aligned}\n\\]", "18"),
    ("Answer: She has 16 eggs. She eats 7.\n16 - 7 = 9\nSo she makes 18 dollars.", "18"),
    ("A: Let's think step by step.\nShe has 9 eggs, and makes 18 dollars.", "18"),
    ("To find the answer:\n1. Take 9.\n2. Double it to get 18.", "18"),
    ("Answer: She makes 18 dollars.\n\nExplanation: she sells 9 eggs. So each costs 2.", "18"),
    ("The answer is 17. Wait, no, the answer is 18.", "18"),
    ("The answer is 18. If the answer is 19, then 2 are left over.", "18"),
    ("The answer is 18. Let me see that the answer is correct: 18 / 2 = 9.", "18"),
    ("The answer is not 17 but 18.", "18"),
    ("I put it in \\boxed{}.\nAnswer: 18", "18"),
    ("\\boxed{18} or \\boxed{18}", "18"),
    ("\\[\\boxed{x = 18}\\]\n\\[\\boxed{18}\\]", "18"),
    ("{'answer': 18, 'steps': 3}", "18"),
    ('{"answer": "\\frac{1}{2}"}', "0.5"),
    ("#### Final Answer: 18", "18"),
    ("#### 1. Setup\nShe has 9.\n#### 2. Result\nShe makes 18.", "18"),
    ("Answer: 1/2 or 0.5", "0.5"),
    ("Answer: 90 minutes, or 1.5 hours", "90"),
    ("Answer: 1/3, or about 0.33", "1/3"),
    ("Answer: 1/3 ≈ 0.33", "1/3"),
    ("So 10 / 3 ≈ 3.33", "3.33"),
    ("She sells 9 eggs for $18.", "18"),
    ("She had 20 eggs and sold 18.", "18"),
    ("It rose from 10 to 18.", "18"),
    ("On day 3, 18 eggs remain.", "18"),
    ("Note that she has 9 eggs.\n9 * 2 = 18", "18"),
    ("If she sells 9 eggs, she makes 18 dollars.", "18"),
    ("Because 9 are sold, she makes 18.", "18"),
    ("**Step 3:** 9 * 2 = 18", "18"),
    ("| Total | 18 |\n|---|---|", "18"),
    ("**Total:** 18", "18"),
    ("Total:18", "18"),
    ("The area is 18 m².", "18"),
    ("It gives 18 kg of CO2.", "18"),
    ("Answer: 18°C", "18"),
    (r"\boxed{18^{\text{th}}}", "18"),
    ('{"result": 18, "steps": 3}', "18"),
    ("So she makes **18** dollars. She sold 9 eggs.", "18"),
    ("So she has **9** eggs. She makes 9 * 2 = 18.", "18"),
    ("She makes 18 dollars, which is 2 more than Bob.", "18"),
    ("The answer is 18.\nThe answer is in dollars.", "18"),
    ("So 18 = x.", "18"),
    ("Answer: 12 new students", "12 students"),
    ("Answer: 1 box", "1 boxes"),
    ("She has 18.\nFinal answer:", "18"),
    (" 93.\n\nThe answer is", "93"),
    (" 46 < 93", "93"),
    (" 46 is smaller than 93.", "93"),
    (" 93, 46 is smaller.", "93"),
    ("Divide by 5: 90/5 = 5A/5 or 18 = A.", "18"),
    ("Week 3:210 pages", "210"),
    ("He got 9 a day because he works, so he got 9 * 2 = 18.", "18"),
    ("He has 9 because 4 + 5 = 9\n=> 18", "18"),
    ("It takes 18h", "18"),
    ("It is 300K", "300"),
    (r"It is $18\ \Omega$", "18"),
    (r"It is 18 \\", "18"),
    (r"So $x \to 18$", "18"),
    ("<span>18</span></s>", "18"),
    ('The tool gave {"result": 9}. Twice that is 18.', "18"),
    ('The format is {"answer": 0}.\nAnswer: 18', "18"),
    ('{"answer": 3,000}', "3000"),
    ("<solution>Take 9.\nDouble it: 9 * 2 = 18</solution>", "18"),
    ("<answer>18</answer>\n<solution>9 twice</solution>", "18"),
    ("<SOLUTION>\nParis\n</SOLUTION>", "Paris"),
    ("The answer is 18. The best option is to sell 9.", "18"),
    ("I reasoned in <think> tags. Answer: 18", "18"),
    ("Answer: 18\n\\boxed{", "18"),
    (r"\boxed{18} \fbox{Done}", "18"),
    ("Answer: 18\n3 hens laid them", "18"),
    ("Answer: 1. One is left.\nThat took 2 days.", "1"),
    ("**Final Answer:**\nThe number of eggs in 3 boxes is\n\\[\n18\n\\]", "18"),
    ("答：3天一共卖了18个。", "18"),
    ("Answer: > 5", "> 5"),
    ("Answer: =", "="),
    ("18", "<think>So it is \\boxed{18}.</think>"),
    (r"\[ 9 \times 2 \approx 18 \]", "18"),
    (" 57 is larger than 23.", "57"),
    (r"\boxed{35}", r"35\%"),
    ("Answer: 35 percent", "35"),
    ("Answer: 35%", "0.35"),
    (r"\boxed{64}", r"64\text{ square metres}"),
    (r"\boxed{64\,\mathrm{m}^2}", r"64\text{ square metres}"),
    ("She has 18 eggs in total.", "18 eggs"),
    (r"\boxed{90^\circ}", "90 degrees"),
    (r"\boxed{\begin{pmatrix} 4 \\ 9 \end{pmatrix}}", r"\begin{pmatrix} 4 \\ 9 \end{pmatrix}"),
    (r"\boxed{\begin{pmatrix}4\\9\end{pmatrix}}", r"\begin{pmatrix} 4 \\ 9 \end{pmatrix}"),
    (r"\boxed{\left( 1, \dfrac{\pi}{2} \right)}", r"(1,\frac{\pi}{2})"),
    (r"\boxed{2} and \boxed{3}", "2, 3"),
    ("Answer: 3:45", "3:45"),
    ("Answer: 2x", "2x"),
    ("18", "<think>The answer is 3.</think>The answer is 18."),
    ("The answer is (B).", "B"),
    ("**Answer: B) Paris**", "B"),
    ("The correct option is **B. 42**", "(B)"),
    ("Answer: Option B, because A is too small", "B"),
    ("Answer: B. Vitamin C", "B"),
    (r"\boxed{\textbf{(B)}\ 42}", "B"),
    ("A fails.\n\nB", "B"),
    ("故选：Ｂ。", "B"),
    ("The answer is Paris. It lies on the Seine.", "Paris"),
    ("Answer: Yes, because 3 is odd.", "yes"),
    ("**Final Answer:**\n\n*St. Louis*", "St. Louis"),
    ('{"answer": "caf\\u00e9", "why": "the answer is French"}', "café"),
    ("答案是北京。", "北京"),
    ("```\nParis\n```", "Paris"),
    ("Answer: R&B", "R&B"),
]
WRONG = [
    (r"\boxed{65}", r"64\text{ square metres}"),
    ("Answer: 5 m", "5 cm"),
    ("Answer: 2 AM", "2 PM"),
    ("Answer: 2", "2xy"),
    ("Answer: 2", "2 pi"),
    ("Answer: 2π", "2"),
    ("So it is 2√3.", "3"),
    ("So it is 2^3.", "3"),
    ("Answer: 3:45", "3"),
    ("Answer: 2.5e-3", "2.5"),
    ("It is 2.5e-3", "3"),
    ("Answer: 5 million", "5"),
    ("Answer: two hundred", "2"),
    ("Answer: 1½", "5.5"),
    (r"\boxed{- 5}", "5"),
    ("Answer: 0.35%", "35%"),
    ("Answer: 1000%", "10"),
    ("Answer: 0.0000003", "0.0000001"),
    ("Answer: 18-20", "18"),
    ("Answer: 18 to 20", "18"),
    ("Answer: 18 (or 19)", "18"),
    ("Answer: 18 eggs or 19 eggs", "18"),
    ("Answer: 18 if she rests, otherwise 19", "18"),
    ("Answer: x = 17 or x = 18", "18"),
    ("The answer is 17, or the answer is 18.", "18"),
    ("Answer:\n- 18\n- 19", "18"),
    ("18, 19, 20", "18"),
    ("答案是18或19", "18"),
    ("The answer is greater than 18.", "18"),
    ("Answer: x > 18", "18"),
    ("Answer: ±18", "18"),
    ("She has 18. The answer is unknown.", "18"),
    ("Answer: 12 teachers", "12 students"),
    ("Answer: 5 north", "5 south"),
    ("Answer: > 18", "18"),
    ("Answer: a, b", "a"),
    ("Answer: A.D.", "A"),
    ("Answer: 17 = x or 18 = x", "18"),
    (" 46 is smaller than 93.", "46"),
    ("She makes 9 * 18 =", "18"),
    ("She makes 18 *", "18"),
    (r"\boxed{17} \boxed{18}", "18"),
    (r"\boxed{\begin{pmatrix} 4 & 9 \end{pmatrix}}", r"\begin{pmatrix} 49 \end{pmatrix}"),
    ("Answer: A or B", "A"),
    ("Answer: A, B", "A"),
    ("Answer: (A) and (C)", "A"),
    ("Answer: A cat", "A"),
    (r"\boxed{a - b}", "a"),
    ("Answer: 4 June", "4 July"),
    ("Answer: C. Vitamin B", "B"),
    ("Answer: Paris or London", "Paris"),
    ("Answer: Paris (or London)", "Paris"),
    ("Answer: Paris. Or maybe London.", "Paris"),
]


@pytest.mark.parametrize(("response", "label"), RIGHT)
def test_final_answer_pays(response, label):
    assert final_answer(response, label, {}) == 1


@pytest.mark.parametrize(("response", "label"), WRONG)
def test_final_answer_does_not_pay(response, label):
    assert final_answer(response, label, {}) == 0


@pytest.mark.parametrize("verifier", [final_answer, maths.boxed_accuracy])
def test_a_label_counts_in_millions_only_if_its_row_does(verifier):
    response, row = r"\boxed{4 \text{ million}}", {"question": "How many millions are left?"}
    assert [verifier(response, label, row) for label in ("4", "4000000", "4000")] == [1, 1, 0]
    assert [verifier(response, label, {}) for label in ("4", "4000000")] == [0, 1]


@pytest.mark.parametrize("verifier", NO_ANSWER)
def test_only_what_follows_the_reasoning_is_an_answer(verifier):
    answer = "<answer>\nAnswer: \\boxed{7}\n</answer>"
    assert verifier(f"<think>Perhaps \\boxed{{6}}.</think>{answer}", "7", {}) == 1
    for response in (
        "<think>Perhaps \\boxed{7}, but I should check whether",
        "<think>Try 5, then 6, then 7",
        f"<think>{answer}",
        f"Well. <think>{answer}",
        f"<think>{answer}</think>",
        f"{answer}</think>I give up.",
        f"<think>Hm.</think><think>{answer}",
        f"[THINK]{answer}",
    ):
        assert verifier(response, "7", {}) == NO_ANSWER[verifier], response


@pytest.mark.parametrize(
    ("answer", "label", "score"),
    [
        (r"\frac{1}{3^{70}}", r"\frac{1}{3^{71}}", 0),
        (r"\frac{1}{3^{70}}", r"\frac{1}{3^{70} + 1}", 0),
        (r"\frac{1}{3^{70}}", r"9^{-35}", 1),
        ("0.0", "0.0000004", 0),
        ("0.0000003", "0.0000001", 0),
        ("0.1234567", "0.1234568", 0),
        ("1.0000001", "1", 0),
        ("10^{100} + 1", "10^{100}", 0),
        (r"\gcd(4, 6)", "2", 1),
        ("2 n", "2", 0),
        ("2 R", "2", 0),
        ("9^{9^{9^9}}", "9^{9^{9^{9}}}", 1),
        ("2 A", "2 B", 0),
        (r"\frac{1}{2} mgh", r"\frac{1}{2} mgR", 0),
        ("18 eggs", "18", 1),
        (r"1 \text{ or 2}", r"1\text{ or 2}", 1),
        (r"\frac12} or \boxed{0.5", "0.5", 1),
        ("(0.0000001, 0.0000002)", "(0.0000002, 0.0000001)", 0),
        ("0.0000001, 0.0000002, 0", "0.0000002, 0, 10^{-7}", 1),
        ("0.0000001, 3", "3, 0.0000002", 0),
        (r"\frac{1}{2004!}", r"\frac{1}{2006!}", 0),
        (r"\sin^2 1 + \cos^2 1 - 1", "0", 1),
        (r"(-\infty, 1 + i]", r"(-\infty, i + 1]", 1),
        (r"6.6 \times 10^{-34}", r"1.6 \times 10^{-19}", 0),
        ("x = 0.0000001", "0.0000002", 0),
        ("(0.0000001, 2)", "(0.0000003, 2)", 0),
        ("(0.0000001, 2)", "(10^{-7}, 2)", 1),
        (r"\begin{pmatrix} 0.0000001 \\ 1 \end{pmatrix}", r"\begin{pmatrix} 0.0000002 \\ 1 \end{pmatrix}", 0),
        (r"\begin{pmatrix} 0.5 \\ 1 \end{pmatrix}", r"\begin{pmatrix} \frac12 \\ 1 \end{pmatrix}", 1),
        ("x < 10^{-20}", "x < 10^{-21}", 0),
        ("0.333333", r"\frac{1}{3}", 1),
        ("0.33", r"\frac{1}{3}", 0),
        ("1.414214", r"\sqrt{2}", 1),
        (r"\sqrt{2} + \sqrt{3}", r"\sqrt{5 + 2\sqrt{6}}", 1),
        ("0.3", "0.30000000000000004", 1),
        ("35", r"35\%", 1),
        ("36", r"35\%", 0),
        (r"35\%", r"35\%", 1),
        (r"12.5\%", "12.5", 1),
        ("0.35", r"35\%", 1),
        (r"0.35\%", r"35\%", 0),
        (r"p = 35\%", "35", 1),
        ("2.5e-3", "0.0025", 1),
        ("x = 2.5e-3", "0.0025", 1),
        ("2e-1", r"-1 + 2e", 1),
        ("2e-3", r"-3 + 2e", 1),
        ("64", r"64\text{ square metres}", 1),
        (r"5\text{ m}", r"5\text{ cm}", 0),
        (r"5\text{ million}", "5", 0),
        ("2", "2xy", 0),
        ("１８个", "18", 1),
        (r"18 \text{ or 19}", "18", 0),
        (r"17} or \boxed{18", "18", 0),
        (r"3} and \boxed{2", "2, 3", 1),
    ],
)
def test_equivalence(answer, label, score):
    assert maths.boxed_accuracy(f"\\boxed{{{answer}}}", label, {}) == score


@pytest.mark.parametrize(
    ("response", "score"),
    [
        ("**Answer:** 18", 1),
        ("**Answer**: **18**.", 1),
        ("Answer: \\(18\\).", 1),
        ("Answer:\n$$\n18\n$$", 1),
        ("Answer:\n\\[\n18\n\\]", 1),
        ("Answer: \\(18\\), \\(19\\)", -1),
        ("Answer: 1**8", -1),
        ("Answer: $18$ or $19$", -1),
        ("Answer: x = 17 or x = 18", -1),
    ],
)
def test_an_answer_line_may_have_markup_but_no_second_guess(response, score):
    assert maths.answer_line_accuracy(response, "18", {}) == score


@pytest.mark.parametrize("answer", ["- 5", "a  +\nb", "x²"])
def test_a_closing_box_matches_a_label_that_is_spelled_alike(answer):
    box = f"\\boxed{{{answer}}}"
    assert [maths.retool_reward(box, label, {}) for label in (answer, f"So {box}.")] == [1, 1]


@pytest.mark.parametrize(
    "loop",
    [
        *" \n1*(#${",
        "1,",
        "1 ",
        "1. ",
        "\\boxed{",
        "\\boxed{1}",
        "\\text{",
        "<answer>",
        "answer is ",
        "1 because ",
        "best option is ",
        '"answer": [',
    ],
)
def test_a_looping_response_is_graded(loop):
    """A pattern that took quadratic time would hang here."""
    response = "Answer: " + loop * (50_000 // len(loop))
    for verifier in (
        final_answer,
        maths.answer_line_accuracy,
        maths.retool_reward,
        shape.strict_format,
    ):
        assert verifier(response, "7", {}) <= 0 and verifier(response, "Paris", {}) <= 0
