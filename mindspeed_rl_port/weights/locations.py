"""Finds the folder that a path, a run or a hub id stands for."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mindspeed_rl_port.config.schema.role import RoleConfig
from mindspeed_rl_port.data import hub
from mindspeed_rl_port.errors import Note, UserError
from mindspeed_rl_port.storage.adapter_folder import (
    ADAPTER_CONFIG,
    is_adapter,
    model_config,
    read_base_record,
    stated_base,
)
from mindspeed_rl_port.storage.checkpoints import find_checkpoint
from mindspeed_rl_port.storage.ownership import exported_iteration
from mindspeed_rl_port.weights.adapter import PICKLED, SAFETENSORS
from mindspeed_rl_port.weights.per_rank import is_per_rank

SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model")
WEIGHT_FILES = ("model*.safetensors",)


class NotAtHandError(UserError):
    """A model's files are neither on disk nor on the hub."""


def locate(location: str, patterns: tuple[str, ...]) -> Path:
    """A Hugging Face folder, or a checkpoint's like it, from a path, a run folder or a hub id."""
    path = Path(location).expanduser().absolute()
    if path.is_dir():
        return path if (path / "config.json").exists() or is_per_rank(path) else newest_weights(path)
    with _from_hub(location):
        folder = hub.download(location, "model", patterns)
        if is_adapter(folder):  # unless the repository has a model's weights too
            hub.download(location, "model", WEIGHT_FILES)
        return folder


def locate_adapter(location: str) -> Path:
    folder = locate(location, (*SMALL_FILES, SAFETENSORS))
    return folder if (folder / SAFETENSORS).exists() else locate(location, (*SMALL_FILES, PICKLED))


def base_location(adapter: Path, role: RoleConfig) -> str:
    """The model that an adapter belongs to: the one that the user names, or else the one that it names."""
    fix = "Name its folder or hub id in lora_base_model, beside load, or with --base in `msrl export`."
    if not (base := role.lora_base_model or stated_base(adapter)):
        raise UserError(f"{adapter / ADAPTER_CONFIG} names no base model. {fix}")
    try:
        folder = locate(base, SMALL_FILES)
    except NotAtHandError as error:
        raise NotAtHandError(
            f"The base model of the adapter in {adapter} is missing: {error} {fix}"
        ) from error
    if is_adapter(folder):
        raise UserError(
            f"The base of the adapter in {adapter} is {base}, which is an adapter too. Merge that one with "
            "`msrl export`, and name the result in lora_base_model."
        )
    return base


def lasting_location(location: str) -> str:
    """A hub id with its commit, or the very folder that a path stands for now."""
    pinned = pin_model(location)
    return str(locate(pinned, SMALL_FILES)) if Path(pinned).expanduser().is_dir() else pinned


def pin_model(location: str, note: Note = lambda text: None) -> str:
    """A hub id with its commit, which means the same files to every process. A folder stays as it is."""
    if Path(location).expanduser().is_dir():
        return location
    with _from_hub(location):
        return hub.pin(location, "model", note)


@contextmanager
def _from_hub(location: str) -> Iterator[None]:
    if not hub.REPOSITORY.fullmatch(location):
        raise NotAtHandError(f"{location} is not a folder. Give a Hugging Face folder or a hub id.")
    try:
        yield
    except hub.HubError as error:
        message = f"{location} is not a folder, and not a model that the hub gives us ({error})."
        raise NotAtHandError(message) from error


def description_folder(role: RoleConfig) -> Path:
    """Where the model's config.json is. A per-rank checkpoint leaves that to the tokenizer's folder."""
    folder = locate(role.load, SMALL_FILES)
    if is_adapter(folder) and not model_config(folder).exists():
        folder = locate(base_location(folder, role), SMALL_FILES)
    if is_per_rank(folder) and not (folder / "config.json").exists():
        return locate(role.tokenizer_name_or_path, SMALL_FILES)
    return folder


def newest_weights(path: Path) -> Path:
    checkpoint = find_checkpoint(path)
    if checkpoint and checkpoint.iteration != exported_iteration(path):
        return checkpoint.path / "actor"
    if read_base_record(path / "adapter") and is_adapter(path / "adapter"):  # hf/ has it only rounded
        return path / "adapter"
    return path / "hf" if (path / "hf" / "config.json").exists() else path


def read_json(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    try:
        fields = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return fields
