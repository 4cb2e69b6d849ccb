"""The workloads of the throughput benchmark, and the rows that both trainers read."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEARNING_RATE = 1e-6


@dataclass(frozen=True)
class Workload:
    algorithm: str
    prompts: int
    samples: int  # of a prompt
    prompt_tokens: tuple[int, int]
    answer_tokens: tuple[int, int]  # of a turn
    has_long_tail: bool = False  # answers' lengths are log-normal, with those bounds at 2 sigma
    turns: int = 1
    result_tokens: int = 0  # of a tool, between two turns

    @property
    def groups(self) -> list[tuple[int, list[int]]]:
        """Each prompt's length and its answers'. Every iteration has these, so their times compare."""
        spread = _log_normal if self.has_long_tail else _spread
        answers = spread(self.answer_tokens, self.prompts * self.samples).reshape(self.prompts, -1)
        return list(zip(_spread(self.prompt_tokens, self.prompts).tolist(), answers.tolist(), strict=True))

    @property
    def answers(self) -> list[int]:
        return [answer for _, answers in self.groups for answer in answers]

    def rows(self, tokenizer: PreTrainedTokenizerBase, iterations: int) -> list[dict]:
        """Random words of one token each. A dense model takes the same time on any text."""
        words = [text for text in tokenizer.batch_decode([[i] for i in range(5000)]) if _is_word(text)]
        generator = np.random.default_rng(0)

        def text(tokens: int) -> str:
            drawn = "".join(generator.choice(words, tokens))
            assert len(tokenizer.encode(drawn, add_special_tokens=False)) == tokens
            return drawn

        if self.turns > 1:
            prompts = (text(prompt) for prompt, _ in self.groups * iterations)
            return [
                {
                    "prompt": prompt,
                    "opening": tokenizer.encode(prompt),
                    "turns": self.turns,
                    "result": self.result_tokens,
                }
                for prompt in prompts
            ]
        if self.algorithm == "grpo":
            return [{"prompt": text(prompt), "answer": "0"} for prompt, _ in self.groups * iterations]
        return [  # both trainers append EOS to an answer
            {"prompt": text(prompt), "chosen": text(chosen - 1), "rejected": text(rejected - 1)}
            for prompt, (chosen, rejected) in self.groups * iterations
        ]


WORKLOADS = {
    "plain": Workload("grpo", 4, 8, (60, 140), (48, 48)),
    "few-shot": Workload("grpo", 2, 8, (330, 750), (48, 48)),
    "long-answer": Workload("grpo", 2, 8, (60, 140), (256, 256)),
    "dpo": Workload("dpo", 16, 2, (60, 140), (40, 250)),
    "agent": Workload("grpo", 2, 8, (200, 400), (24, 24), turns=4, result_tokens=20),
    "long-tail": Workload("grpo", 4, 4, (60, 140), (8, 512), has_long_tail=True),
}


class Iteration(NamedTuple):
    """Seconds, and the work that was done in them."""

    whole: float
    generate: float  # for DPO, the reference model's pass
    sync: float  # of the weights to the sampler
    answer_tokens: int
    peak_gib: float
    sync_bytes: int = 0


class Trial(NamedTuple):
    workload: Workload
    rows: list[dict]  # of all its iterations
    model: str
    device: str
    folder: Path
    saves: bool = False  # a checkpoint, after the last iteration


Report = Callable[[Iteration], None]


def _spread(bounds: tuple[int, int], count: int) -> np.ndarray:
    """The middles of `count` equal parts of a range, shuffled."""
    middles = bounds[0] + (bounds[1] - bounds[0]) * (2 * np.arange(count) + 1) // (2 * count)
    return np.random.default_rng(count).permutation(middles)


def _log_normal(bounds: tuple[int, int], count: int) -> np.ndarray:
    low, high = np.log(bounds)
    logs = NormalDist((low + high) / 2, (high - low) / 4)
    middles = [round(np.exp(logs.inv_cdf((part + 0.5) / count))) for part in range(count)]
    return np.random.default_rng(count).permutation(middles)


def _is_word(text: str) -> bool:
    return re.fullmatch(" [a-z]{3,}", text) is not None
