"""Each role's sizes, from its config.json or its model block alone. Imports no torch."""

import json
from pathlib import Path
from typing import Any

from mindspeed_rl_port.config.files import reading
from mindspeed_rl_port.config.mindspeed.model_blocks import (
    compare_with_block,
    has_block,
    hf_config_from_block,
)
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.config.schema.role import ROLES, RoleConfig
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.families import refuse_unsupported
from mindspeed_rl_port.families.shape import Shape


def architectures_of(config: Config) -> dict[str, dict[str, Any]]:
    return {name: _architecture(name, role, config) for name, role in config.roles.items()}


def config_file(role: RoleConfig) -> Path | None:
    """The config.json that is on disk. A tokenizer's may be another model's, so a block beats that one."""
    places = [role.load, f"{role.load}/hf"] if role.load else []
    if role.load and not has_block(role):
        places.append(role.tokenizer_name_or_path)
    return next(filter(Path.is_file, (Path(place, "config.json").expanduser() for place in places)), None)


def _architecture(name: str, role: RoleConfig, config: Config) -> dict[str, Any]:
    file = config_file(role)
    if file is None and has_block(role) and (fields := hf_config_from_block(role)):
        return fields
    if name != "actor" and role.load == config.actor.load and not has_block(role):
        return _architecture("actor", config.actor, config)
    fix = f"Select a model block in {ROLES[name].section}.model, or give a Hugging Face model in load."
    try:
        if file is None:
            from mindspeed_rl_port.data import hub  # its client is slow to import

            file = hub.download(role.load, "model", ["config.json"]) / "config.json"
        fields = dict(json.loads(file.read_bytes()))
        shape = Shape(fields)
    except Exception as error:  # the hub's, the system's, and whatever a file of another shape raises
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"Cannot read the sizes of the {name}, {role.load or 'unset'} ({cause}). {fix}"
        ) from error
    with reading(file):
        refuse_unsupported(fields, str(file))
        if not (shape.layers and shape.hidden and shape.heads and shape.vocabulary):
            raise UserError(f"{file} does not describe a language model. {fix}")
        compare_with_block(role, fields)
    return fields
