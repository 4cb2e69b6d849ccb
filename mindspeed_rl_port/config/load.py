"""From a config's name and overrides, or from a dict, to a resolved Config. Neither runs the rules."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mindspeed_rl_port.config import files
from mindspeed_rl_port.config.mindspeed.keys import canonical
from mindspeed_rl_port.config.references import find_references
from mindspeed_rl_port.config.resolve import Resolver
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.config.schema.role import ROLE_SECTIONS
from mindspeed_rl_port.config.schema.section import nest
from mindspeed_rl_port.config.sections import WEIGHTS, Tables, apply_overrides, block_name, to_tables
from mindspeed_rl_port.errors import UserError, fail_on

_MAPPINGS = ("map_keys", "chat_template_kwargs")


def load_config(
    name: str,
    config_dir: str | Path | None = None,
    overrides: Sequence[str] = (),
    algorithm: str | None = None,
) -> Config:
    """Load a file by its path, or by its name on the search path. `algorithm`, if given, beats `stage`."""
    file, folders = files.locate(name, config_dir, "config"), files.search_path(config_dir)
    if "/" in name or file.parent != files.PRESETS:  # what a user's file includes is first sought beside it
        folders = list(dict.fromkeys([file.parent, *folders]))
    tables = to_tables(files.read(file, folders))
    edits = _parse_overrides(overrides, tables)
    _add_blocks(tables, edits, folders)
    apply_overrides(tables, edits)
    paths: dict[tuple[str, ...], Any] = {}
    for section, table in tables.items():  # a block's name may hold dots
        paths |= {(*section.split(".", 1), *key.split(".")): value for key, value in table.items()}
    written = nest(paths)
    with files.reading(file):
        resolved = files.interpolate(written)
    tables = to_tables(resolved)
    _add_blocks(tables, {}, folders)  # a block's name may itself be an interpolation
    config = Resolver(tables).config(algorithm, file.stem, str(file))
    return config.replace(references=find_references(written, resolved))


def config_from_dict(sections: Mapping[str, Any], algorithm: str | None = None) -> Config:
    """The Config that a file with these sections would give."""
    tables = to_tables(sections)
    _add_blocks(tables, {}, files.search_path(None))
    return Resolver(tables).config(algorithm, "config", "")


def _parse_overrides(overrides: Sequence[str], tables: Tables) -> Tables:
    edits: Tables = {}
    problems = []
    for override in overrides:
        try:
            for name, table in _parse_override(override, tables, edits).items():
                edits.setdefault(name, {}).update(table)
        except UserError as error:
            problems.append(str(error))
    fail_on(problems)
    return edits


def _parse_override(override: str, tables: Tables, edits: Tables) -> Tables:
    path, equals, text = override.lstrip("+").partition("=")
    if path.startswith("~"):  # Hydra's way to remove a key
        path, equals, text = path[1:], "=", "null"
    if not equals:
        raise UserError(f"Override {override}: write section.key=value, such as rl_config.epochs=2.")
    section, *keys = path.split(".")
    with files.reading(f"override {override}"):
        value = files.parse_value(path.rpartition(".")[2], text)
    if len(keys) == 2 and canonical(keys[0]) in _MAPPINGS:  # one entry joins those already there
        earlier = {**tables.get(section, {}), **edits.get(section, {})}.get(canonical(keys[0]))
        value = {**(earlier if isinstance(earlier, dict) else {}), keys.pop(): value}
    return to_tables(nest({(section, *keys): value}))


def _add_blocks(tables: Tables, edits: Tables, folders: Sequence[Path]) -> None:
    """Read each selected or edited block that the `defaults` list did not bring."""
    apply_overrides(tables, {name: {"model": t["model"]} for name, t in edits.items() if "model" in t})
    selected = {block_name(tables, section) for section in ROLE_SECTIONS}
    edited = {section.removeprefix("model.") for section in edits if section.startswith("model.")}
    for name in sorted(name for name in selected | edited if name):
        if f"model.{name}" not in tables and "${" not in name:
            try:
                tables |= to_tables({"model": {name: files.read_block(name, folders)}})
            except files.NotFoundError as error:
                raise UserError(f"model={name} should name a model block. {WEIGHTS}\n{error}") from None
