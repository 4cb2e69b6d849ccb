"""Grading by a mock judge that takes 1 s and refuses a fifth of the calls: python -m benchmarks.judge"""

import os
import time
from pathlib import Path

from benchmarks.tables import print_table
from mindspeed_rl_port.config.schema.rl import RewardSettings
from mindspeed_rl_port.rewards.forms import Answer
from mindspeed_rl_port.rewards.grader import Grader
from simulator.services import judge_by_length, serving

GROUPS, GROUP, RETRIES, SEEDS = 64, 8, 12, 10
JUDGE = f"{Path(__file__).parents[1] / 'examples' / 'llm_judge.py'}:judge"


def measure(seed: int) -> dict[str, object]:
    """From the start of the grading process. A refusal takes as long as a verdict."""
    settings = RewardSettings(verifier_function=(JUDGE,), verifier_weight=(1.0,), verifier_retries=RETRIES)
    texts = ["x" * length for length in range(GROUP)]
    group = [Answer(text, messages=[{"role": "assistant", "content": text}]) for text in texts]
    with serving(judge_by_length, seconds=1, refused_share=0.2, seed=seed) as service:
        os.environ.update(JUDGE_URL=service.url, JUDGE_MODEL="mock")
        start = time.perf_counter()
        with Grader(settings, {}, has_reward_model=False) as grader:
            submitted = [grader.submit(group) for _ in range(GROUPS)]
            rewards = [grade.reward for calls in submitted for grade in grader.grades(calls)]
            seconds = time.perf_counter() - start
    lost = sum(reward != len(text) / 10 for reward, text in zip(rewards, texts * GROUPS, strict=True))
    return {
        "Samples": len(rewards),
        "Seconds": f"{seconds:.1f}",
        "Lost or wrong": lost,
        "Calls": service.calls,
        "Refused": service.refused,
        "Most in flight": service.most_in_flight,
    }


if __name__ == "__main__":
    print_table([measure(seed) for seed in range(SEEDS)])
