"""The keys on a run's data."""

from typing import Any

from pydantic import Field, ValidationInfo, field_validator

from mindspeed_rl_port.config.schema.section import ByContent, Section
from mindspeed_rl_port.config.schema.values import ColumnMap, Names, Size, Split, Weights, as_list

PROMPT_TYPES = ("empty", "qwen", "qwen3", "qwen_r1", "qwen_math_r1", "qwen_retool", "qwen_search_tool")


class RowSettings(Section):
    """How a row becomes token ids, in training and in preprocessing alike."""

    map_keys: ByContent[ColumnMap] = Field(default_factory=dict)
    """The columns to read, as in `{prompt: problem, response: gold}`. Default: the usual columns."""
    dataset_additional_keys: ByContent[Names] = ()
    """Further columns of preprocessed data, for verifiers. A raw file only has to hold them."""
    keep_duplicates: ByContent[bool] = False
    """Train on exact copies of a row too."""
    prompt_type_path: ByContent[str | None] = None
    """A JSON file of your own templates, in MindSpeed-RL's format."""
    prompt_type: ByContent[str | None] = None
    """A named template, or `empty` for the text as it is. Default: the tokenizer's chat template."""
    enable_thinking: ByContent[bool | None] = None
    """Short for that option in `chat_template_kwargs`. Default: as the template has it."""
    system_prompt: ByContent[str | None] = None
    """The system message of rows that bring none."""
    chat_template_kwargs: ByContent[dict[str, Any]] = Field(default_factory=dict)
    """Options for the chat template. A row's own win."""
    seq_length: ByContent[Size | None] = None
    """In RL it cuts a prompt. In DPO and SFT it is the longest sequence.
    Default: no cut in RL, or else 2048."""

    @field_validator("prompt_type")
    @classmethod
    def _is_known(cls, name: str | None, earlier: ValidationInfo) -> str | None:
        if name not in (None, *PROMPT_TYPES) and not earlier.data.get("prompt_type_path"):
            raise ValueError(f"should be one of {', '.join(PROMPT_TYPES)}, or in the file prompt_type_path")
        return name


class DataConfig(RowSettings):
    data_path: ByContent[str | tuple[str, ...]] = ""
    """The training rows: a file, a folder or a hub id, or a list of them. Default: required."""
    valid_data_path: ByContent[str | tuple[str, ...] | None] = None
    """The held-out rows, in the same forms."""
    data_weights: Weights | None = None
    """The share of the rows drawn from each entry of `data_path`. Default: their rows are pooled."""
    split: ByContent[Split | None] = None
    """Train, valid and test weights, as in `98,2,0`. It holds rows out if there is no `valid_data_path`."""
    no_shuffle: bool = False
    """Keep the file's order."""

    @field_validator("data_path", "valid_data_path", mode="before")
    @classmethod
    def _are_paths(cls, value: Any) -> Any:
        """Checked here, since pydantic would give an error for each of the two forms."""
        is_list = isinstance(value, list | tuple)
        paths = value if is_list else [] if value in (None, "") else [value]
        if not all(type(path) in (str, int, float) and path != "" for path in paths):
            raise ValueError("should be a path or a list of paths. Their weights go in data_weights")
        return (tuple(map(str, paths)) or "") if is_list else value

    @property
    def train_paths(self) -> tuple[str, ...]:
        return tuple(as_list(self.data_path or ()))

    @property
    def has_lists(self) -> bool:
        return len(self.train_paths) > 1 or len(self.valid_paths) > 1

    @property
    def valid_paths(self) -> tuple[str, ...]:
        return tuple(as_list(self.valid_data_path or ()))
