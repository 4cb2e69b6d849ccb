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
from mindspeed_rl_port.families import refuse_unsupported, text_fields
from mindspeed_rl_port.families.shape import Shape
from mindspeed_rl_port.storage.adapter_folder import ADAPTER_CONFIG, is_adapter, model_config, stated_base


def architectures_of(config: Config) -> dict[str, dict[str, Any]]:
    return {name: _architecture(name, role, config) for name, role in config.roles.items()}


def config_file(role: RoleConfig) -> Path | None:
    """The config.json that is on disk. A tokenizer's may be another model's, so a block beats that one."""
    places = [role.load, f"{role.load}/hf"] if role.load else []
    if role.load and is_adapter(folder := Path(role.load).expanduser()):
        places = [role.load if model_config(folder).exists() else _base_of(role, folder)]
    if role.load and not has_block(role):
        places.append(role.tokenizer_name_or_path)
    return next(filter(Path.is_file, (model_config(Path(place).expanduser()) for place in places)), None)


def _base_of(role: RoleConfig, folder: Path) -> str:
    if not (base := role.lora_base_model or stated_base(folder)):
        raise UserError(
            f"{folder / ADAPTER_CONFIG} names no base model. Name it in lora_base_model, beside load."
        )
    return base


def _architecture(name: str, role: RoleConfig, config: Config) -> dict[str, Any]:
    file = config_file(role)
    if file is None and has_block(role) and (fields := hf_config_from_block(role)):
        return fields
    if name != "actor" and role.load == config.actor.load and not has_block(role):
        return _architecture("actor", config.actor, config)
    fix = f"Select a model block in {ROLES[name].section}.model, or give a Hugging Face model in load."
    if role.load and is_adapter(Path(role.load).expanduser()):
        fix = "Name the adapter's base model in lora_base_model, beside load."
    try:
        if file is None:
            from mindspeed_rl_port.data import hub  # its client is slow to import

            folder, wanted = Path(role.load).expanduser(), ["config.json", ADAPTER_CONFIG]
            folder = folder if is_adapter(folder) else hub.download(role.load, "model", wanted)
            if is_adapter(folder) and not (folder / "config.json").exists():
                base = Path(location := _base_of(role, folder)).expanduser()
                folder = base if base.is_dir() else hub.download(location, "model", wanted)
            file = folder / "config.json"
        fields = text_fields(dict(json.loads(file.read_bytes())))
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
