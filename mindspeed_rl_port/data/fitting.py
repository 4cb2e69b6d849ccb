"""Fits examples to a run's length limits, and counts those that are dropped or cut."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.data.examples import Demonstration, Example, Pair, Prompt, Tokenizer
from mindspeed_rl_port.errors import Note, UserError

SAME_REPLIES = "chosen and rejected are the same"


@dataclass(frozen=True)
class Limits:
    too_long: int  # a prompt of this many tokens is dropped
    kept: int  # tokens of a prompt in RL, or else of a prompt and its response
    why_dropped: str
    why_cut: str
    most_valid: int | None  # rows


def limits_of(config: Config) -> Limits:
    if config.on_policy:
        too_long, kept = config.rl.max_prompt_length, config.max_prompt_tokens
        why_dropped = f"the prompt has {too_long} tokens or more (rl_config.max_prompt_length)"
        why_cut = f"the prompt keeps only its first {kept} tokens (seq_length)"
    else:
        too_long = kept = config.max_sample_tokens
        why_dropped = f"the prompt leaves no room for a response in {kept} tokens (seq_length)"
        why_cut = f"a response loses its end, to fit {kept} tokens with its prompt (seq_length)"
    most_valid = config.run.eval_iters and config.run.eval_iters * config.run.global_batch_size
    return Limits(too_long, kept, why_dropped, why_cut, most_valid)


class Fitting:
    """Of the rows that one data set gives for one use: training or validation."""

    def __init__(self, limits: Limits, tokenizer: Tokenizer, keeps_equal_pairs: bool) -> None:
        self._limits, self._tokenizer, self._keeps_equal_pairs = limits, tokenizer, keeps_equal_pairs
        self.kept = self._cut = 0
        self.dropped: Counter[str] = Counter()  # by reason
        self._for_length = 0  # of those

    def fit(self, whole: Example) -> Example | None:
        """The example itself, a cut copy, or None if it is dropped."""
        limits, example = self._limits, _cut_to_fit(whole, self._limits, self._tokenizer)
        if example is None:
            why = limits.why_dropped
        elif _is_equal_pair(example) and not self._keeps_equal_pairs:  # it has no gradient
            why = SAME_REPLIES
            why += "" if _is_equal_pair(whole) else f" once cut to {limits.kept} tokens (seq_length)"
        else:
            self.kept += 1
            self._cut += example is not whole
            return example
        self.dropped[why] += 1
        self._for_length += why != SAME_REPLIES
        return None

    def report(self, name: str, use: str, note: Note) -> None:
        if not self.kept and (self._for_length or SAME_REPLIES in self.dropped):
            fix = "Raise that limit." if self._for_length else "Name other columns with map_keys."
            raise UserError(f"{name}: no {use} row is left: in each, {', or '.join(self.dropped)}. {fix}")
        total = self.kept + self.dropped.total()
        for why, count in self.dropped.items():
            note(f"{name}: dropped {count} of {total} {use} rows: {why}.")
        if self._cut:
            note(f"{name}: cut {self._cut} of {total} {use} rows: {self._limits.why_cut}.")


def _is_equal_pair(example: Example) -> bool:
    return isinstance(example, Pair) and np.array_equal(example.chosen, example.rejected)


def _cut_to_fit(example: Example, limits: Limits, tokenizer: Tokenizer) -> Example | None:
    prompt = example.ids if isinstance(example, Prompt) else example.prompt
    if len(prompt) >= limits.too_long:
        return None
    room = limits.kept - len(prompt)
    if isinstance(example, Prompt) and room < 0:
        return replace(example, ids=prompt[:room], text=str(tokenizer.decode(prompt[:room].tolist())))
    if isinstance(example, Pair) and max(len(example.chosen), len(example.rejected)) > room:
        return replace(example, chosen=example.chosen[:room], rejected=example.rejected[:room])
    if isinstance(example, Demonstration) and len(example.response) > room:
        end = np.flatnonzero(example.scored[:room])[-1] + 1
        return replace(example, response=example.response[:end], scored=example.scored[:end])
    return example
