"""The keys on a run's data."""

from typing import Any

from pydantic import Field, ValidationInfo, field_validator

from mindspeed_rl_port.config.schema.section import ByContent, Section
from mindspeed_rl_port.config.schema.values import ColumnMap, Names, Size, Split, Weights, as_list

PROMPT_TYPES = ("empty", "qwen", "qwen3", "qwen_r1", "qwen_math_r1", "qwen_retool", "qwen_search_tool")


class RowSettings(Section):
    """How a row becomes token ids, in training and in preprocessing alike."""

    map_keys: ByContent[ColumnMap] = Field(default_factory=dict)
    dataset_additional_keys: ByContent[Names] = ()
    keep_duplicates: ByContent[bool] = False
    prompt_type_path: ByContent[str | None] = None
    prompt_type: ByContent[str | None] = None  # unset: the tokenizer's chat template
    enable_thinking: ByContent[bool | None] = None  # unset: as the template has it
    system_prompt: ByContent[str | None] = None  # for rows that bring none
    chat_template_kwargs: ByContent[dict[str, Any]] = Field(default_factory=dict)  # a row's own win
    seq_length: ByContent[Size | None] = None  # unset, for DPO and SFT: OFFLINE_SEQ_LENGTH

    @field_validator("prompt_type")
    @classmethod
    def _is_known(cls, name: str | None, earlier: ValidationInfo) -> str | None:
        if name not in (None, *PROMPT_TYPES) and not earlier.data.get("prompt_type_path"):
            raise ValueError(f"should be one of {', '.join(PROMPT_TYPES)}, or in the file prompt_type_path")
        return name


class DataConfig(RowSettings):
    data_path: ByContent[str | tuple[str, ...]] = ""
    valid_data_path: ByContent[str | tuple[str, ...] | None] = None
    data_weights: Weights | None = None  # each data_path's share of the rows drawn. Unset: they are pooled
    split: ByContent[Split | None] = None  # train, valid and test weights
    no_shuffle: bool = False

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
