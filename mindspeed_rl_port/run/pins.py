"""What could change under a run, and so is fixed at its first start: hub commits, and today's date."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.config.schema.section import Section
from mindspeed_rl_port.data.folders import hub_repository, pin_data_set
from mindspeed_rl_port.data.row_reader import Reading
from mindspeed_rl_port.errors import Note
from mindspeed_rl_port.storage.adapter_folder import is_adapter
from mindspeed_rl_port.storage.checkpoints import Checkpoint, list_checkpoints
from mindspeed_rl_port.weights.locations import SMALL_FILES, base_location, locate, pin_model

S = TypeVar("S", bound=Section)
_MODEL_KEYS = ("load", "tokenizer_name_or_path", "ref_model", "ref_model_load_path")
_DATA_KEYS = ("data_path", "valid_data_path")
Places = dict[tuple[str, str], str]  # by key and value, since a model and a data set may share a name


@dataclass(frozen=True)
class Pins:
    reading: Reading = field(default_factory=Reading)
    # By a digest of the id as the config names it, since that may have come from the environment.
    commits: dict[str, str] = field(default_factory=dict)

    def as_json(self) -> dict[str, Any]:
        reading = self.reading
        return {"now": reading.now.isoformat(), "every_row": reading.every_row, "commits": self.commits}


def pin_inputs(config: Config, continued: Checkpoint | None, note: Note) -> tuple[Config, Pins]:
    """The config with a commit in each hub id: the one that the run began with, or else today's."""
    actor = config.actor
    own = list_checkpoints(Path(config.run.save).expanduser())[0] if config.run.resume != "never" else []
    pins = _stored(own[-1] if own else continued)

    def pinned(repository: str, resolve: Callable[[str, Note], str], kind: str) -> str:
        key = hashlib.sha256(f"{kind} {repository!a}".encode()).hexdigest()[:16]
        if key not in pins.commits:
            pins.commits[key] = resolve(repository, note).rpartition("@")[2]
        return f"{repository.partition('@')[0]}@{pins.commits[key]}"

    places: Places = {}
    for model in (*(role.load for role in config.roles.values()), actor.tokenizer_name_or_path):
        if not Path(model).expanduser().is_dir():
            places |= {(key, model): pinned(model, pin_model, "model") for key in _MODEL_KEYS}
    for data in config.data.train_paths + (config.data.valid_paths if config.run.eval_iters != 0 else ()):
        if repository := hub_repository(data):
            place = pinned(repository, pin_data_set, "data set") + data.removeprefix(repository)
            places |= {(key, data): place for key in _DATA_KEYS}
    config = _with_places(config, places)
    for name, role in config.roles.items():
        if is_adapter(folder := locate(role.load, SMALL_FILES)):
            base = base_location(folder, role)
            if not Path(base).expanduser().is_dir() and (commit := pinned(base, pin_model, "model")) != base:
                config = config.replace(roles=config.roles | {name: role.replace(lora_base_model=commit)})
    return config, pins


def _stored(checkpoint: Checkpoint | None) -> Pins:
    if checkpoint is None:
        return Pins()
    if stored := checkpoint.state["identity"].get("pins"):
        return Pins(Reading(datetime.fromisoformat(stored["now"]), stored["every_row"]), stored["commits"])
    # This run began before there were pins. It wrote its config.yaml just after it had read its data.
    config = checkpoint.path.parents[1] / "config.yaml"
    started = (config if config.exists() else checkpoint.path).stat().st_mtime
    return Pins(Reading(datetime.fromtimestamp(started), every_row=True))


def _with_places(config: Config, places: Places) -> Config:
    def placed(key: str, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(placed(key, item) for item in value)
        return places.get((key, value), value)

    def moved(section: S) -> S:
        changes: dict[str, Any] = {key: moved(part) for key, part in section if isinstance(part, Section)}
        changes |= {key: placed(key, value) for key, value in section if key in _MODEL_KEYS + _DATA_KEYS}
        return section.replace(**changes)

    references = {(key, places.get((key, old), old)): text for (key, old), text in config.references.items()}
    roles = {name: moved(role) for name, role in config.roles.items()}
    return moved(config).replace(roles=roles, references={**config.references, **references})
