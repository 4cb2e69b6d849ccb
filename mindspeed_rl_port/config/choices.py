"""A key that takes one of a few words takes them in any letter case."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, get_args, get_origin

from mindspeed_rl_port.config.schema.data import PROMPT_TYPES
from mindspeed_rl_port.config.schema.section import Section

Choices = Mapping[str, Iterable[Any]]  # by the last part of a key's name


def choices_in(*sections: type[Section]) -> dict[str, list[Any]]:
    """Those that the fields' types state, in inner sections too."""
    found: dict[str, list[Any]] = {}
    for section in sections:
        for name, field in section.model_fields.items():
            if isinstance(field.default, Section):
                found |= choices_in(type(field.default))
            elif words := list(_literals(field.annotation)):
                found[name] = words
    return found


def template_choices(*tables: Mapping[str, Any]) -> Choices:
    """A user's file of templates may have a `Qwen` of its own, so with one the name stays as it is."""
    return {} if any(table.get("prompt_type_path") for table in tables) else {"prompt_type": PROMPT_TYPES}


def _literals(annotation: Any) -> Iterator[Any]:
    for argument in get_args(annotation):
        yield from [argument] if get_origin(annotation) is Literal else _literals(argument)


def respelled(table: Mapping[str, Any], choices: Choices) -> dict[str, Any]:
    """A copy in which each choice is spelled as the code spells it. Any other value stays as it is."""
    return {key: _respell(value, choices.get(key.rpartition(".")[2], ())) for key, value in table.items()}


def _respell(value: Any, words: Iterable[Any]) -> Any:
    if isinstance(value, list | tuple) and words:
        return [_respell(item, words) for item in value]
    matches = (word for word in words if isinstance(word, str) and word.lower() == str(value).lower())
    return next(matches, value)
