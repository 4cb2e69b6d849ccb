"""How often `final_answer` agrees with GSM8K's authors: python examples/gsm8k_agreement.py SOLUTIONS.jsonl"""

import json
import sys

from mindspeed_rl_port.rewards.plain import final_answer

with open(sys.argv[1], encoding="utf-8") as lines:
    agreed = [
        final_answer(solution["solution"], row["ground_truth"], row) == solution["is_correct"]
        for row in map(json.loads, lines)
        for solution in row.values()
        if isinstance(solution, dict)
    ]
print(f"{sum(agreed)} of {len(agreed)}")
