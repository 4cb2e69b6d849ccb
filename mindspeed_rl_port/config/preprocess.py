"""A preprocessing job, as a file in configs/datasets/ describes it."""

from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from mindspeed_rl_port.config import files
from mindspeed_rl_port.config.choices import choices_in, respelled, template_choices
from mindspeed_rl_port.config.schema.data import RowSettings
from mindspeed_rl_port.errors import UserError, fail_on, show

_HINTS = """
    cache_dir dataset_impl json_keys keep_newlines log_interval make_vocab_size_divisible_by n_subs
    overwrite_cache pad_vocab_size_to placeholder_token reward_tokens seed streaming tokenizer_not_use_fast
    workers"""
_REFUSALS = {
    "append_eod": "a second end token",
    "interleave_probs": "mixing data sets",
    "merge_group_keys": "merging preprocessed files",
    **dict.fromkeys(("pack", "neat_pack"), "packing in advance (training packs rows itself)"),
    **dict.fromkeys(("merge_file", "vocab_file"), "a tokenizer outside a Hugging Face folder"),
    "script_data_dir": "running a data set's script",
    "split_sentences": "splitting into sentences",
}


class PreprocessConfig(RowSettings):
    input: str
    output_prefix: str
    tokenizer_name_or_path: str
    tokenizer_type: Literal["HuggingFaceTokenizer", "PretrainedFromHF"] = "HuggingFaceTokenizer"
    trust_remote_code: bool = False
    handler_name: Literal[
        "R1AlpacaStyleInstructionHandler",
        "Math17kAlpacaStyleInstructionHandler",
        "AlpacaStyleInstructionHandler",
        "AlpacaStylePairwiseHandler",
    ]


def load_job(
    name: str, config_dir: str | None, overrides: Sequence[str]
) -> tuple[PreprocessConfig, list[str]]:
    """The job, and what to tell the user about it."""
    file = files.locate(name, config_dir, "data set config", group="datasets")
    values = {key.replace("-", "_"): value for key, value in files.read_settings(file).items()}
    for override in overrides:
        key, equals, text = override.lstrip("+").partition("=")
        if not equals:
            raise UserError(f"Override {override}: write key=value, such as input=train.jsonl.")
        with files.reading(f"override {override}"):
            values[key.replace("-", "_")] = files.parse_value(key, text)
    with files.reading(file):
        values = files.interpolate(values)
    job = _validated(values, file)
    # As in MindSpeed-RL, these two columns are used only where map_keys names them.
    job = job.replace(map_keys={"system": "", "history": ""} | job.map_keys)
    hints = sorted(values.keys() & set(_HINTS.split()))
    return job, [f"Config: {file}", *([f"Note: no effect here: {', '.join(hints)}."] if hints else [])]


def _validated(values: dict[str, Any], file: Path) -> PreprocessConfig:
    known = [*PreprocessConfig.model_fields, *_HINTS.split(), *_REFUSALS]
    problems = []
    for key, value in values.items():
        if key not in known:
            nearest = "".join(f" Did you mean {other}?" for other in get_close_matches(key, known, n=1))
            problems.append(f"{file}: unknown key {key}.{nearest}")
        elif key in _REFUSALS and value:
            feature = _REFUSALS[key]
            problems.append(f"{file}: {key}={show(value)}: {feature} is not supported. Remove the key.")
    fail_on(problems)
    stated = {key: values[key] for key in PreprocessConfig.model_fields if values.get(key) not in (None, "")}
    if "prompt_type" not in values:  # null is the chat template
        stated["prompt_type"] = "empty"
    choices = {**choices_in(PreprocessConfig), **template_choices(stated)}
    try:
        return PreprocessConfig.model_validate(respelled(stated, choices))
    except ValidationError as error:
        lines = (f"{file}: {e['loc'][0]}: {e['msg'].removeprefix('Value error, ')}." for e in error.errors())
        raise UserError("\n".join(lines)) from None
