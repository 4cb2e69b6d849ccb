"""Config sections as flat tables of dotted keys, and the command-line overrides that edit them."""

from collections.abc import Mapping
from typing import Any

from mindspeed_rl_port.config.mindspeed.keys import KNOWN, SECTIONS, canonical, key_space
from mindspeed_rl_port.config.schema.block import ModelBlock
from mindspeed_rl_port.config.schema.role import ROLE_SECTIONS, SHARED
from mindspeed_rl_port.config.unknown_keys import refuse_unknown
from mindspeed_rl_port.errors import UserError, show

WEIGHTS = f"A model's folder or hub id goes in {SHARED}.load."
Table = dict[str, Any]
Tables = dict[str, Table]  # by section; the block NAME is the section "model.NAME"
_SOURCE_KEYS = ("load", "tokenizer_name_or_path", "lora_base_model")
_BLOCK_KEYS = {"model", *ModelBlock.model_fields}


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
    """Raises one error for all the keys that are unknown."""
    tables: Tables = {}
    unknown: Table = {}
    for name, values in sections.items():
        section = canonical(str(name))
        if section == "model" and isinstance(values, Mapping | None):
            for block, keys in (values or {}).items():
                if isinstance(keys, Mapping | None):
                    tables[f"model.{block}"] = _flatten(SHARED, keys or {})
                else:
                    unknown[f"model.{block}"] = keys
        elif section in SECTIONS:
            tables[section] = _flatten(section, _mapping(section, values))
        else:
            unknown[section] = values
    for section, table in tables.items():
        known = KNOWN[key_space(section)]
        unknown |= {f"{section}.{key}": value for key, value in table.items() if key not in known}
    refuse_unknown(unknown)
    return tables


def inherits(section: str, key: str) -> bool:
    """From the shared section. A teacher is another model, so the actor's block says nothing about it."""
    return section != "teacher_config" or key not in _BLOCK_KEYS


def block_name(tables: Tables, section: str) -> str | None:
    """The model block that a role section selects, if any."""
    shared = tables.get(SHARED, {}) if inherits(section, "model") else {}
    name = {**shared, **tables.get(section, {})}.get("model")
    if not isinstance(name, str | None):
        raise UserError(
            f"model={show(name)} should be the name of one model block, such as qwen3_8b. {WEIGHTS}"
        )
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
                feeds = fed == "actor_config" or (key not in _SOURCE_KEYS and inherits(fed, key))
                if (section == SHARED and feeds and key in tables.get(fed, {})) or uses_block:
                    tables[fed][key] = value
