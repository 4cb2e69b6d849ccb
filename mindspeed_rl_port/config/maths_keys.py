"""The keys that decide a run's maths: all those that the schema does not mark otherwise."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from mindspeed_rl_port.config.mindspeed.keys import SHARED
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.config.schema.fields import Section
from mindspeed_rl_port.config.schema.rl import CommonRLSettings, RLConfig
from mindspeed_rl_port.config.schema.role import PART_OF, ROLES


class MathsKey(NamedTuple):
    place: str  # section.key, as a user writes it
    value: Any
    default: Any


def maths_keys(config: Config) -> Iterator[MathsKey]:
    exempt = {"neutral", "by content", *(["if offline"] if config.on_policy else [])}
    yield from _keys(SHARED, config.run, exempt)
    yield from _keys(SHARED, config.data, exempt)
    for name, role in config.roles.items():
        marks = exempt if ROLES[name].trained else {*exempt, "if trained"}
        yield from _keys(ROLES[name].section, role, marks)
    yield from _keys("rl_config", config.rl, exempt, RLConfig if config.on_policy else CommonRLSettings)
    if config.on_policy:
        yield from _keys("generate_config", config.generate, exempt)


def _keys(
    place: str, section: Section, exempt: set[str], kind: type[Section] | None = None
) -> Iterator[MathsKey]:
    for name, field in (kind or type(section)).model_fields.items():
        if any(mark in field.metadata for mark in exempt):
            continue
        value = getattr(section, name)
        if isinstance(value, Section):
            yield from _keys(place if name in PART_OF.values() else f"{place}.{name}", value, exempt)
        else:
            yield MathsKey(f"{place}.{name}", value, field.get_default(call_default_factory=True))
