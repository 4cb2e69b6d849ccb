"""The samples that `msrl verify` runs: random tokens in awkward lengths, or real text."""

from collections.abc import Iterable, Sequence
from itertools import cycle, islice, zip_longest

import numpy as np
from transformers import PreTrainedTokenizerBase

from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.data.example_builder import ExampleBuilder, build_each
from mindspeed_rl_port.data.examples import RowKind
from mindspeed_rl_port.data.row_source import Row
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.families.shape import Shape
from mindspeed_rl_port.packing.sample import Ints, Sample
from mindspeed_rl_port.verify.compare import ragged_batch
from mindspeed_rl_port.verify.forest import forest_batch, ladder_batch
from mindspeed_rl_port.verify.passages import PASSAGES

LONGEST_RANDOM_SAMPLE, LONGEST_PROMPT, LONGEST_RESPONSE = 48, 160, 80
# Rounding is a matter of chance, so both sides' errors settle only over many tokens.
FEWEST_ROWS, SHORTEST_RESPONSE = 4, 24
# Prompts whose shared segments are shorter than a delta net's convolution, and then cross a chunk's end.
LADDER = (2, 3, 4, 6, 68)
Text = tuple[Ints, Sequence[Ints]]  # a prompt and its responses


def random_batch(config: Config, shape: Shape) -> list[Sample]:
    """Uneven groups, among them the shortest possible prompt and response, and a forest of episodes."""
    generator = np.random.default_rng(config.run.seed)
    half = max(min(config.max_sample_tokens, LONGEST_RANDOM_SAMPLE) // 2, 1)
    groups = [(1, [1, half])]
    for _ in range(2 * config.actor.layout.data_parallel_size + 1):
        responses = 2 if config.algorithm == "dpo" else generator.integers(1, 5)
        prompt, *lengths = generator.integers(1, half + 1, 1 + responses).tolist()
        groups.append((prompt, lengths))
    seed, vocab_size = config.run.seed, shape.vocabulary
    samples = ragged_batch(groups, vocab_size, seed) + forest_batch(vocab_size, len(groups), seed)
    if "delta" in shape.kinds and (prompts := [n for n in LADDER if n + 3 <= config.max_sample_tokens]):
        samples += ladder_batch(vocab_size, samples[-1].group + 1, prompts, seed)
    return samples


def rows_batch(config: Config, tokenizer: PreTrainedTokenizerBase) -> list[Sample]:
    """The first rows of the training data sets in turn, under the run's own template."""
    kinds: dict[str, RowKind] = {"dpo": "pair", "sft": "demonstration"}
    kind = kinds.get(config.algorithm, "prompt")
    builder = ExampleBuilder(tokenizer, config.data, kind, needs_prompt=not config.rl.environment)

    def text(row: Row) -> Text:
        if config.algorithm == "dpo":
            pair = builder.pair(row)
            return pair.prompt, [pair.chosen, pair.rejected]
        try:
            example = builder.demonstration(row)
            return _with_long_response(example.prompt, example.response)
        except UserError:
            if not config.on_policy:  # only on-policy rows need no worked answer
                raise
            ids = builder.prompt(row).ids
            return _with_long_response(ids, ids[:0])

    sources = map(builder.find, config.data.train_paths)
    sets = [builder.select(source, is_listed=config.data.has_lists).rows() for source in sources]
    rows = (row for turn in zip_longest(*sets) for row in turn if row)
    return _samples(config, build_each(rows, text))


def passages_batch(config: Config, tokenizer: PreTrainedTokenizerBase) -> list[Sample]:
    texts = []
    for question, answer in PASSAGES:
        prompt, response = tokenizer.encode(question), tokenizer.encode(answer, add_special_tokens=False)
        texts.append(_with_long_response(np.array(prompt), np.array(response)))
    return _samples(config, texts)


def _with_long_response(prompt: Ints, response: Ints) -> Text:
    """A response that is short, or missing, starts within the prompt."""
    ids = np.concatenate([prompt, response])
    if len(ids) < 2:
        raise UserError("its text is a single token.")
    prompt, response = np.split(ids, [max(min(len(prompt), len(ids) - SHORTEST_RESPONSE), 1)])
    return prompt, [response]


def _samples(config: Config, texts: Iterable[Text]) -> list[Sample]:
    half = max(config.max_sample_tokens // 2, 1)
    rows = list(islice(cycle(texts), max(FEWEST_ROWS, config.actor.layout.data_parallel_size + 1)))
    prompt, (response, *others) = rows[0]
    rows[0] = prompt, [response, *(others or [response[: (len(response) + 1) // 2]])]  # so a prompt is shared
    return [
        Sample(group, _shortened(prompt, min(half, LONGEST_PROMPT)), response[: min(half, LONGEST_RESPONSE)])
        for group, (prompt, responses) in enumerate(rows)
        for response in responses
    ]


def _shortened(prompt: Ints, most: int) -> Ints:
    """It loses its middle, since a model leans on its first tokens."""
    return np.delete(prompt, slice(most // 4, most // 4 + max(len(prompt) - most, 0)))
