"""Config sections as flat tables of dotted keys, and the command-line overrides that edit them."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from mindspeed_rl_port.config.mindspeed.keys import KNOWN, SECTIONS, canonical, key_space, suggestion
from mindspeed_rl_port.config.schema.role import ROLE_SECTIONS, SHARED
from mindspeed_rl_port.errors import UserError, fail_on, show

Table = dict[str, Any]
Tables = dict[str, Table]  # by section; the block NAME is the section "model.NAME"


def _mapping(place: str, value: Any) -> Mapping[Any, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise UserError(f"{place} should hold `key: value` lines, not {show(value)}.")
    return value or {}


def _flatten(section: str, values: Mapping[Any, Any], prefix: str = "") -> Table:
    table: Table = {}
    for name, value in values.items():
        key = canonical(f"{prefix}{name}")
        inner = [known for known in KNOWN[key_space(section)] if known.startswith(f"{key}.")]
        if inner and value is None:
            table |= dict.fromkeys(inner)
        elif inner and isinstance(value, Mapping):
            table |= _flatten(section, value, f"{key}.")
        else:
            table[key] = value
    return table


def to_tables(sections: Mapping[str, Any]) -> Tables:
    tables: Tables = {}
    for name, values in sections.items():
        section = canonical(str(name))
        if section == "model":
            for block, keys in _mapping("model", values).items():
                tables[f"model.{block}"] = _flatten(SHARED, _mapping(f"model.{block}", keys))
        elif section in SECTIONS:
            tables[section] = _flatten(section, _mapping(section, values))
        else:
            raise _unknown_section(section)
    return tables


def _unknown_section(name: str) -> UserError:
    is_key = any(key.split(".")[0] == name for keys in KNOWN.values() for key in keys)
    nearest = get_close_matches(name, SECTIONS, n=1)
    if is_key or not nearest:
        return UserError(f"{name} is not a section ({', '.join(SECTIONS)}). {suggestion(SHARED, name)}")
    return UserError(f"Unknown section {name}. Did you mean {nearest[0]}?")


def check_keys(tables: Tables) -> None:
    places = [(section, key) for section, table in tables.items() for key in table]
    unknown = [(section, key) for section, key in places if key not in KNOWN[key_space(section)]]
    fail_on([f"Unknown key {section}.{key}. {suggestion(section, key)}" for section, key in unknown])


def block_name(tables: Tables, section: str) -> str | None:
    """The model block that a role section selects, if any."""
    name = {**tables.get(SHARED, {}), **tables.get(section, {})}.get("model")
    if not isinstance(name, str | None):
        raise UserError(f"model={show(name)} should be the name of one model block, such as qwen3_8b.")
    return name


def apply_overrides(tables: Tables, overrides: Tables) -> None:
    """Write each override into its section, and over the files' value in every section that it feeds."""
    roles = [section for section in ROLE_SECTIONS if tables.get(section)]
    for section in sorted(overrides, key=lambda name: (not name.startswith("model."), name != SHARED)):
        for key, value in overrides[section].items():
            tables.setdefault(section, {})[key] = value
            for fed in (SHARED, *roles):
                uses_block = section == f"model.{block_name(tables, fed)}"
                # The shared weights and tokenizer are the actor's. Another role's own stay.
                feeds = fed == "actor_config" or key not in ("load", "tokenizer_name_or_path")
                if (section == SHARED and feeds and key in tables.get(fed, {})) or uses_block:
                    tables[fed][key] = value
