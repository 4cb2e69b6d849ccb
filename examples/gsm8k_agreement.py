"""How often `final_answer` agrees with GSM8K's authors: python examples/gsm8k_agreement.py SOLUTIONS.jsonl

Each solution is graded as it is, and again with its last line, such as `A: 18`, rewritten in each form below.
"""
# ruff: noqa: RUF001

import json
import re
import sys
from decimal import Decimal

from mindspeed_rl_port.rewards.plain import final_answer

# The answer takes the place of @.
FORMS = [
    "A: @",
    "#### @",
    "@",
    "**@**",
    "Answer: @",
    "Answer: $@.",
    "ANSWER = @",
    "Ans. @",
    "**Answer:** @ dollars",
    "**Answer**: **@**",
    "**Final Answer:**\n@",
    "**Final Answer**\n\n@\n\nIt took 3 steps.",
    "### Final Answer\n\nShe is left with **@** after 12 days.",
    "#### Answer\n- @ eggs",
    "### ✅ Final Answer:\n$$\n@\n$$",
    "Final Answer: The final answer is $@$. I hope it is correct.",
    "The answer is @.\n\nI hope this answer is helpful! Ask me for 2 more.",
    "The answer to the question is about @ km/h (see step 2).",
    "So the answer is \\(@\\), since 12 + 7 = 19.",
    "The answer is:\n\\[\nx = @\n\\]",
    "\\textbf{Answer:} $@\\,\\text{m}^2$",
    "\\boxed{@}",
    "$\\boxed{\\$@}$ for 3 days",
    "\\[\n\\boxed{\\textbf{@} \\text{ square metres}}\n\\]",
    "\\boxed{\\boxed{@}}",
    "\\boxed{\\text{The total is @ eggs}}",
    "\\boxed{x = @}",
    "$\\boxed @$",
    "\\fbox{@}",
    "\\boxed{@\\%}",
    "<answer>@</answer>",
    "<answer>\nShe has @ left after 3 days.\n</answer>",
    "<answer>@",
    "<final_answer>@</final_answer>",
    "<|begin_of_box|>@<|end_of_box|>",
    '{"answer": "@", "confidence": 0.9}',
    '```json\n{\n  "final_answer": "@",\n  "steps": 3\n}\n```',
    "Answer:\n```text\n@\n```",
    "The result is `@`.",
    "答案：@",
    "所以答案是@个，共用了3天。",
    "**最终答案**：@元。",
    "答：一共有@个。",
    "Therefore, the total is @ dollars in 3 days.",
    "Thus, after 12 weeks, she has €@ (a 5% rise).",
    "So he needs **@ boxes** to pack 144 eggs.",
    "Hence the total is @, because 12 + 7 = 19.",
    "She has @ left.\n\nCheck: 12 + 7 = 19. And 19 - 7 = 12.",
    "She has @ left.\n\n**Verification:**\n- 12 + 7 = 19\n- This matches the 19 we were given.",
    "She has @ left.\nNote: this assumes 7 days a week.",
    "<think>The answer is 12345.</think>\n\nShe has @ left.",
]
SPELLINGS = {
    "thousands": lambda number: f"{number:,f}",
    "LaTeX thousands": lambda number: f"${number:,f}$".replace(",", "{,}"),
    "thin spaces": lambda number: f"{number:,f}".replace(",", "\u202f"),
    "trailing zeros": lambda number: f"{number + Decimal('0.00'):f}",
    "full width": lambda number: f"{number:f}".translate(
        str.maketrans("0123456789.-", "０１２３４５６７８９．−")
    ),
    "e notation": lambda number: f"{number:e}",
    "powers of ten": lambda number: re.sub(r"e\+?(.+)", r" \\times 10^{\1}", f"{number:e}"),
    "a fraction": lambda number: "\\dfrac{{{}}}{{{}}}".format(*number.as_integer_ratio()),
}
SPELLED_IN = ["Answer: @", "\\boxed{@}", "So the total is @."]
# Nothing here gives one finished answer, so no solution may be paid.
UNPAID = [
    "<think>\nA: @",
    "<think>\\boxed{@}</think>I cannot tell.",
    "The answer is @ or 12345.",
    "Answer: 12345 dollars, or maybe @ dollars",
    "It is either 12345 or @.",
    "The answer is @. Or perhaps 12345.",
    "The answer is between @ and 12345.",
    "The answer is not @.",
    "\\boxed{12345} or \\boxed{@}",
    "\\boxed{@, 12345}",
    "\\boxed{@\\sqrt{2}}",
    "\\boxed{@",
    '{"answer": [@, 12345]}',
]


def rewritten(solution, form, spell=None):
    """A solution that was cut off before its answer stays as it is."""
    working, marker, answer = solution.rpartition("\nA: ")
    if not marker:
        return solution
    if spell and re.fullmatch(r"-?[\d,.]+", answer):
        answer = spell(Decimal(answer.replace(",", "")))
    return f"{working}\n{form.replace('@', answer)}"


def main(path):
    with open(path, encoding="utf-8") as lines:
        rows = list(map(json.loads, lines))
    solutions = [(each, row) for row in rows for each in row.values() if isinstance(each, dict)]
    cases = [(repr(form), form, None) for form in FORMS + UNPAID]
    cases += [
        (f"{form!r} in {name}", form, spell) for name, spell in SPELLINGS.items() for form in SPELLED_IN
    ]
    for name, form, spell in cases:
        agreed = sum(
            final_answer(rewritten(each["solution"], form, spell), row["ground_truth"], row)
            == (each["is_correct"] and form not in UNPAID)
            for each, row in solutions
        )
        print(f"{agreed} of {len(solutions)}  {name}")


if __name__ == "__main__":
    main(sys.argv[1])
