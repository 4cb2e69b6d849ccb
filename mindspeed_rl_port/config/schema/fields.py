"""The base class of every config section, the value types that they share, and the marks on keys.

A key is taken to change a run's maths, so a run does not resume with another value, unless it has a mark.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, NamedTuple, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

T = TypeVar("T")
Neutral = Annotated[T, "neutral"]  # changes no maths. On a section, that holds for all of its keys
ByContent = Annotated[T, "by content"]  # resuming compares the model or the examples that it leads to
IfTrained = Annotated[T, "if trained"]  # changes the maths only in a role that is trained
IfOffline = Annotated[T, "if offline"]  # changes the maths only in DPO or SFT


class Key(NamedTuple):
    path: tuple[str, ...]
    value: Any
    default: Any
    marks: tuple[Any, ...]  # its own, and those of the sections around it

    @property
    def place(self) -> str:
        return ".".join(self.path)


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        unknown = (update or {}).keys() - type(self).model_fields.keys()
        assert not unknown, f"{type(self).__name__} has no {unknown}, which pydantic would accept in silence"
        return super().model_copy(update=update, deep=deep)

    def walk(self, *path: str, marks: tuple[Any, ...] = ()) -> Iterator[Key]:
        """Each key, with those of inner sections. Their paths start with `path`."""
        for name, field in type(self).model_fields.items():
            value, own_marks = getattr(self, name), (*marks, *field.metadata)
            if isinstance(value, Section):
                yield from value.walk(*path, name, marks=own_marks)
            else:
                yield Key((*path, name), value, field.get_default(call_default_factory=True), own_marks)


def nest(values: Mapping[tuple[str, ...], Any]) -> dict[str, Any]:
    """Mappings within mappings, from each value's path."""
    nested: dict[str, Any] = {}
    for (*parents, leaf), value in values.items():
        node = nested
        for parent in parents:
            node = node.setdefault(parent, {})
        node[leaf] = value
    return nested


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _split_commas(value: Any) -> Any:
    """`16,17` is one string in YAML, and a lone `16` is an int."""
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else _as_list(value)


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

Names = Annotated[tuple[str, ...], BeforeValidator(_as_list)]
Floats = Annotated[tuple[Float, ...], BeforeValidator(_as_list)]
Counts = Annotated[tuple[Count, ...], BeforeValidator(_split_commas)]
Split = Annotated[tuple[NonNegative, ...], BeforeValidator(_split_commas), AfterValidator(_three_weights)]
ColumnMap = Annotated[dict[str, str], BeforeValidator(_column_map)]
