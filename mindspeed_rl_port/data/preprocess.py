"""Writes a data set as the .bin/.idx files that MindSpeed-RL's handlers write."""

import os
from collections.abc import Iterator
from pathlib import Path

from mindspeed_rl_port.config.preprocess import PreprocessConfig
from mindspeed_rl_port.data.example_builder import ExampleBuilder, build_each
from mindspeed_rl_port.data.examples import RowKind, Tokenizer
from mindspeed_rl_port.data.indexed import Fields, write_rows
from mindspeed_rl_port.data.row_source import Row
from mindspeed_rl_port.data.tokenised import PAIR_FIELDS, SEQUENCE_FIELDS, sequence_fields
from mindspeed_rl_port.errors import RunError, UserError


def preprocess(job: PreprocessConfig, tokenizer: Tokenizer) -> list[str]:
    """Returns what to tell the user."""
    is_pairs = job.handler_name == "AlpacaStylePairwiseHandler"
    is_prompts = job.handler_name.startswith(("R1", "Math17k"))
    extra = [key for key in job.dataset_additional_keys if key not in SEQUENCE_FIELDS]
    if extra and not is_prompts:
        raise UserError(f"{job.handler_name} keeps no other columns. Remove dataset_additional_keys.")
    names = PAIR_FIELDS if is_pairs else (*SEQUENCE_FIELDS, *dict.fromkeys(extra))
    kind: RowKind = "pair" if is_pairs else "demonstration"
    if is_prompts:
        kind = "labelled prompt" if "labels" in job.dataset_additional_keys else "prompt"
    builder = ExampleBuilder(tokenizer, job, kind)
    if (source := builder.find(job.input)).fields:
        raise UserError(f"{job.input} is preprocessed already. Set input to the raw data.")
    selection = builder.select(source)
    limit, size, written = job.seq_length, 0, 0

    def fields(row: Row) -> Fields:
        if is_pairs:
            pair = builder.pair(row)
            chosen = sequence_fields(pair.prompt, pair.chosen, side="chosen_")
            return chosen | sequence_fields(pair.prompt, pair.rejected, side="rejected_")
        if not is_prompts:
            example = builder.demonstration(row)
            return sequence_fields(example.prompt, example.response, example.scored)
        prompt, columns = builder.prompt(row), builder.columns(row)
        texts = {"labels": prompt.label} | {key: columns.text(key) for key in extra}
        return builder.fields.prompt_fields(prompt, texts)

    def short_rows() -> Iterator[Fields]:
        nonlocal size, written
        for row in build_each(selection.rows(), fields):
            size += 1
            if limit is None or max(map(len, row.values())) < limit:
                written += 1
                yield row
        if not written:
            raise UserError(f"{job.input}: every row has {limit} tokens or more. Raise seq_length.")

    if os.path.basename(job.output_prefix) in ("", ".", ".."):
        raise UserError(f"output_prefix={job.output_prefix} must end in a name, such as dataset/data.")
    prefix = Path(os.path.expanduser(job.output_prefix)).absolute()
    try:
        write_rows(prefix, names, short_rows())
    except OSError as error:
        raise RunError(f"Cannot write {prefix}_packed_*: {error}") from None
    if written < size:
        builder.note(f"Dropped {size - written} of {size} rows: {limit} tokens or more (seq_length).")
    done = f"Wrote {written} rows. Train on them with megatron_training.data_path={prefix}"
    return [*builder.notices, *builder.summary, done]
