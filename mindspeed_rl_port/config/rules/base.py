"""What a rule is given and what it reports, and how a file's rules are found."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.config.schema.role import ROLES, LayoutConfig, RoleConfig

Keys = Sequence[str | dict[str, Any]]  # names of keys to look up, and other values with their labels


class Violation(NamedTuple):
    keys: Keys
    problem: str
    fix: str


Violations = Iterator[Violation]
Rule = Callable[..., Violations]


def rules_in(module: dict[str, Any], *parameters: type) -> list[Rule]:
    """The functions among a module's globals that take these types and yield Violations, in order."""
    signature = [*parameters, Violations]
    return [item for item in module.values() if [*getattr(item, "__annotations__", {}).values()] == signature]


class NamedRole(NamedTuple):
    name: str
    config: RoleConfig

    @property
    def layout(self) -> LayoutConfig:
        return self.config.layout

    @property
    def section(self) -> str:
        return ROLES[self.name].section

    @property
    def ranks_key(self) -> str:
        return f"rl_config.{ROLES[self.name].resource}.num_npus"

    def keys(self, *names: str) -> dict[str, Any]:
        places = {name: self.ranks_key if name == "num_ranks" else f"{self.section}.{name}" for name in names}
        return {place: self.config.value_of(name) for name, place in places.items()}


def look_up(keys: Keys, subject: NamedRole | Config) -> dict[str, Any]:
    """The keys of the role or the run that a rule was given, by their full names, with their values."""
    values: dict[str, Any] = {}
    for key in keys:
        if isinstance(key, dict):
            values |= key
        elif isinstance(subject, NamedRole):
            values |= subject.keys(key)
        else:
            values |= {found.place: found.value for found in subject.file_keys() if found.path[-1] == key}
    return values


def either(options: Iterable[object]) -> str:
    *others, last = map(str, options)
    return f"{', '.join(others)} or {last}" if others else last


def divisors(number: int) -> list[int]:
    return [candidate for candidate in range(1, min(number, 1024) + 1) if number % candidate == 0]
