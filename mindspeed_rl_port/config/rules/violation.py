"""What a rule reports, and what a rule about one role is given."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from mindspeed_rl_port.config.schema.role import ROLES, RoleConfig


class Violation(NamedTuple):
    keys: dict[str, Any]  # full key names and their values
    problem: str
    fix: str


Violations = Iterator[Violation]


class NamedRole(NamedTuple):
    name: str
    config: RoleConfig

    @property
    def section(self) -> str:
        return ROLES[self.name].section

    @property
    def ranks_key(self) -> str:
        return f"rl_config.{ROLES[self.name].resource}.num_npus"

    def keys(self, *names: str) -> dict[str, Any]:
        return {
            self.ranks_key if name == "num_ranks" else f"{self.section}.{name}": self.config.value_of(name)
            for name in names
        }


def either(options: Iterable[object]) -> str:
    *others, last = map(str, options)
    return f"{', '.join(others)} or {last}" if others else last


def divisors(number: int) -> list[int]:
    return [candidate for candidate in range(1, min(number, 1024) + 1) if number % candidate == 0]
