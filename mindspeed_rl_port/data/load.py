"""Loads a run's training and validation examples, from its data sets or from the cache."""

import os
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.config.user_code import GIVEN
from mindspeed_rl_port.data import cache
from mindspeed_rl_port.data.example_builder import ExampleBuilder
from mindspeed_rl_port.data.examples import RowKind, Tokenizer
from mindspeed_rl_port.data.fitting import limits_of
from mindspeed_rl_port.data.row_reader import Reading
from mindspeed_rl_port.data.run_data import Splits
from mindspeed_rl_port.data.source_names import name_files
from mindspeed_rl_port.data.tokenising import Tokenising
from mindspeed_rl_port.errors import UserError

_ONCE_ACCEPTED = (
    "\nAn earlier release began this run, and may have misread these rows in silence. To go on, correct "
    "them and set megatron_training.resume to allow_changes."
)


def load_examples(config: Config, tokenizer: Tokenizer, reading: Reading | None = None) -> Splits:
    """The examples of the type that `config.algorithm` trains on. With no `data_path`, `train` is empty."""
    data, limits = config.data, limits_of(config)
    builder = ExampleBuilder(tokenizer, data, _row_kind(config), reading, not config.rl.environment)
    own = [builder.find(path) for path in data.train_paths]
    held_out = [builder.find(path, True) for path in data.valid_paths if limits.most_valid != 0]
    names = name_files(own, config.references), name_files(held_out or own, config.references)
    uncached = len(builder.notices)  # those so far, such as that the hub is down, are of this start alone

    files = [source.all_files for source in own + held_out]
    files.append([Path(os.path.expanduser(data.prompt_type_path))] if data.prompt_type_path else [])
    fingerprint = builder.fingerprint()
    settings = _without_temporary_folders(ascii([fingerprint, limits, files, names]), config)
    find_entry = partial(cache.entry_for, list(chain(*files)), settings)
    entry = find_entry() if fingerprint else None
    if entry and (cached := cache.read(entry)):
        train, rest = cached
        return replace(rest, train=train, notices=builder.notices + rest.notices)

    try:
        train, rest = Tokenising(builder, data, limits, *names).splits(own, held_out)
    except UserError as error:
        raise UserError(f"{error}{_ONCE_ACCEPTED * builder.reading.every_row}") from None
    try:
        if entry and entry == find_entry():  # a file may have changed while it was read
            cache.write(entry, train, replace(rest, notices=builder.notices[uncached:]))
    except OSError as error:
        builder.note(f"Cannot cache the examples ({error}). Set MSRL_CACHE to another folder.")
    return replace(rest, train=train, notices=builder.notices)


def _without_temporary_folders(text: str, config: Config) -> str:
    """Rows that are given in Python are written to another folder by each call."""
    for (_, path), written in config.references.items():
        if written == f"{GIVEN}rows":
            text = text.replace(os.path.dirname(path), GIVEN)
    return text


def _row_kind(config: Config) -> RowKind:
    if not config.on_policy:
        return "pair" if config.algorithm == "dpo" else "demonstration"
    needs_label = config.rl.compares_with_label and not config.rl.agent  # an agent may score itself
    return "labelled prompt" if needs_label else "prompt"
