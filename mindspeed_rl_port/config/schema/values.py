"""The types of the keys' values."""

import json
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _split_commas(value: Any) -> Any:
    """`16,17` is one string in YAML, and a lone `16` is an int."""
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else as_list(value)


def _three_weights(weights: tuple[float, ...]) -> tuple[float, ...]:
    if not 1 <= len(weights) <= 3 or weights[0] == 0:
        raise ValueError("should be train,valid,test weights with train above 0, such as 98,2,0")
    return (*weights, 0.0, 0.0)[:3]


def _column_map(value: Any) -> Any:
    columns = json.loads(value) if isinstance(value, str) else value
    return {role: name or "" for role, name in columns.items()} if isinstance(columns, dict) else columns


_NUMBER = BeforeValidator(_not_bool)

Int = Annotated[int, _NUMBER]
Count = Annotated[int, Field(ge=0), _NUMBER]
Size = Annotated[int, Field(ge=1), _NUMBER]
Seed = Annotated[int, Field(ge=0, lt=2**32), _NUMBER]
Float = Annotated[float, _NUMBER]
NonNegative = Annotated[float, Field(ge=0), _NUMBER]
Positive = Annotated[float, Field(gt=0), _NUMBER]
Fraction = Annotated[float, Field(ge=0, le=1), _NUMBER]
BelowOne = Annotated[float, Field(ge=0, lt=1), _NUMBER]

Names = Annotated[tuple[str, ...], BeforeValidator(as_list)]
NameSet = Annotated[
    tuple[str, ...], BeforeValidator(_split_commas), AfterValidator(lambda names: tuple(sorted(set(names))))
]
Weights = Annotated[tuple[NonNegative, ...], BeforeValidator(_split_commas)]
Floats = Annotated[tuple[Float, ...], BeforeValidator(as_list)]
Counts = Annotated[tuple[Count, ...], BeforeValidator(_split_commas)]
Split = Annotated[tuple[NonNegative, ...], BeforeValidator(_split_commas), AfterValidator(_three_weights)]
ColumnMap = Annotated[dict[str, str], BeforeValidator(_column_map)]
