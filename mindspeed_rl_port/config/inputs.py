"""The keys on a run's data."""

from typing import Literal

from pydantic import Field

from mindspeed_rl_port.config.fields import ColumnMap, Names, Section, Size, Split


class DataSettings(Section):
    data_path: str = ""
    valid_data_path: str | None = None
    split: Split | None = None  # train, valid and test weights
    map_keys: ColumnMap = Field(default_factory=dict)
    dataset_additional_keys: Names = ()
    no_shuffle: bool = False
    prompt_type: Literal["empty"] | None = None
    seq_length: Size | None = None  # unset, for DPO and SFT: OFFLINE_SEQ_LENGTH
