"""Preference pairs from GSM8K's model solutions: python examples/gsm8k_pairs.py SOLUTIONS.jsonl > pairs.jsonl

A question with both a correct and a wrong solution gives one pair, from the first of each.
"""

import json
import sys

with open(sys.argv[1], encoding="utf-8") as lines:
    for row in map(json.loads, lines):
        solutions = [value for value in row.values() if isinstance(value, dict)]
        first = {solution["is_correct"]: solution["solution"] for solution in reversed(solutions)}
        if len(first) == 2:
            print(json.dumps({"question": row["question"], "chosen": first[True], "rejected": first[False]}))
