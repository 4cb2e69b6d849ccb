"""Prompts to scored groups of responses."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from mindspeed_rl_port.data.examples import Prompt
from mindspeed_rl_port.engine.role import Role
from mindspeed_rl_port.packing.sample import Sample
from mindspeed_rl_port.rewards.grader import Grader
from mindspeed_rl_port.rollout.handle import Rollout
from mindspeed_rl_port.rollout.turns import Request
from mindspeed_rl_port.run.run import Run
from mindspeed_rl_port.tracking.timer import PhaseTimer


@dataclass(frozen=True)
class Episode:
    prompt: Prompt
    sample: Sample
    text: str
    reward: float  # NaN if a verifier failed
    scores: dict[str, float]  # by verifier, unweighted
    cut_off: bool  # by a length limit, not a stop token


Group = list[Episode]


class Rollouts:
    def __init__(self, run: Run, grader: Grader | None) -> None:
        self._run, self._grader = run, grader
        self._stops = run.generation["eos_token_id"]

    def collect(
        self,
        prompts: Sequence[Prompt],
        samples: int,
        key: tuple[int, ...],
        timer: PhaseTimer,
        first: int = 0,
        greedy: bool = False,
    ) -> list[Group]:
        """Groups are numbered from `first`. A seed comes from `key`, group and sample, never the rank."""
        seed = self._run.config.generate.sampling_config.seed
        requests = [
            Request(prompt.ids, own, greedy)
            for number, prompt in enumerate(prompts, first)
            for own in np.random.SeedSequence([seed, *key, number])
            .generate_state(samples, np.uint64)
            .tolist()
        ]
        rollout = Rollout(self._run.roles["actor"].group, self._stops)
        tickets, turns = list(map(rollout.submit, requests)), {}
        with timer("rollout"):
            while rollout.unfinished:
                turns.update(rollout.step())
                self._run.stopping.abandon_if_signalled()
        completions = [turns[ticket] for ticket in tickets]
        asked = [prompt for prompt in prompts for _ in range(samples)]
        drawn = [
            Sample(
                first + index // samples,
                prompt.ids,
                completion.ids,
                targets={"sampler_log_prob": completion.log_probs},
            )
            for index, (prompt, completion) in enumerate(zip(asked, completions, strict=True))
        ]
        episodes = iter(self._score(asked, drawn, timer))
        return [list(islice(episodes, samples)) for _ in prompts]

    def _score(
        self, prompts: Sequence[Prompt], samples: Sequence[Sample], timer: PhaseTimer
    ) -> list[Episode]:
        run = self._run
        texts = [self._text(sample) for sample in samples]
        rewards, scores = np.zeros(len(samples)), {}
        if self._grader:
            with timer("rule_reward"):
                labels, rows = [p.label for p in prompts], [p.row for p in prompts]
                grades = self._grader.grade(texts, labels, rows, run.stopping.abandon_if_signalled)
            rewards, scores = grades.reward, grades.scores
            if grades.failures:
                run.display.note(
                    f"{len(grades.failures)} of {len(samples)} samples are left out: {grades.failures[0]}"
                )
        if "reward" in run.roles:
            with timer("reward_model"):
                rewards = rewards + run.config.rl.reward_model_weight * model_rewards(
                    run.roles["reward"], samples
                )
        return [
            Episode(
                prompt,
                sample,
                text,
                float(rewards[i]),
                {name: float(s[i]) for name, s in scores.items()},
                cut_off=sample.response[-1] not in self._stops,
            )
            for i, (prompt, sample, text) in enumerate(zip(prompts, samples, texts, strict=True))
        ]

    def _text(self, sample: Sample) -> str:
        ids = sample.response.tolist()
        if ids[-1] in self._stops:  # not every stop token is a special one
            ids.pop()
        return str(self._run.tokenizer.decode(ids, skip_special_tokens=True))


def model_rewards(reward: Role, samples: Sequence[Sample]) -> np.ndarray:
    """As transformers scores a sequence: at its last token that is not padding.

    The engine gives outputs where a token is predicted, so a placeholder follows that last token.
    """
    queries = []
    for sample in samples:
        kept = np.flatnonzero(sample.response != reward.architecture.pad_token_id)
        length = kept[-1] + 1 if len(kept) else 0
        queries.append(
            Sample(
                sample.group,
                sample.prompt,
                np.append(sample.response[:length], 0),
                np.arange(length + 1) == length,
            )
        )
    return np.concatenate(reward.infer(queries), dtype=np.float64)
