"""The base class of every config section, and the marks on its keys.

A key is taken to change a run's maths, so a run does not resume with another value, unless it has a mark.
"""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, NamedTuple, Self, TypeVar

from pydantic import BaseModel, ConfigDict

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

    def replace(self, **changes: Any) -> Self:
        """A copy with other values. For an inner section, a dict gives only those that change."""
        for name, value in changes.items():
            if isinstance(inner := getattr(self, name), Section) and isinstance(value, dict):
                changes[name] = inner.replace(**value)
        return self.model_copy(update=changes)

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
