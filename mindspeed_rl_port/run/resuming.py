"""Where a run starts: from `load`, from its own last checkpoint, or from one that it continues."""

from dataclasses import replace
from pathlib import Path

from mindspeed_rl_port.config.references import References, escaped, expand_variables
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.config.schema.role import ROLES, RoleConfig
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.families import shape_of
from mindspeed_rl_port.families.lora import adapter_shapes, repeated_factors
from mindspeed_rl_port.models.architecture import VALUE_HEAD
from mindspeed_rl_port.run.identity import HELD_OUT_DATA, TRAINING_DATA, differences
from mindspeed_rl_port.run.job import Job
from mindspeed_rl_port.run.saved_groups import IN_FLIGHT, SavedGroup, read_in_flight
from mindspeed_rl_port.storage.adapter_folder import is_adapter
from mindspeed_rl_port.storage.checkpoints import Checkpoint, find_checkpoint, list_checkpoints
from mindspeed_rl_port.storage.loop_state import LoopState
from mindspeed_rl_port.weights.per_rank import is_per_rank
from mindspeed_rl_port.weights.source import WeightSource
from mindspeed_rl_port.weights.torch_dist import open_checked

_PATH_KEYS = ("load", "tokenizer_name_or_path")
_READ_DIFFERENTLY = (
    "\nAn earlier release began this run. If you have changed nothing, the cause may be that this release "
    "corrects how some rows are read: the files of a split, the label's column, a context or system_prompt "
    "column, or messages that were saved as text. With allow_changes the run keeps its weights, optimizer "
    "and position, goes on with the corrected rows, and shows how it reads them. To keep the columns that "
    "it used before, name them in megatron_training.map_keys, where null turns one off."
)


def origins(config: Config) -> dict[str, dict[str, str]]:
    """Each role's first weights and tokenizer, in a form that holds from any working folder."""
    return {
        name: {key: _lasting(key, getattr(role, key), config.references) for key in _PATH_KEYS}
        for name, role in config.roles.items()
    }


def starting_point(config: Config) -> tuple[Config, Checkpoint | None]:
    """The config with its original weights in `load`, and another run's checkpoint to continue, if any.

    A `load` that names the run being resumed stands for what that run first loaded. So the reference
    policy stays what it was.
    """
    settings = config.run
    save, load = (Path(path).expanduser().resolve() for path in (settings.save, config.actor.load))
    own = list_checkpoints(save)[0][-1:] if settings.resume != "never" else []
    is_model = (load / "config.json").exists() or is_per_rank(load)
    loaded = None if is_model or load == save else find_checkpoint(load)
    if loaded and (settings.finetune or loaded.path.is_relative_to(save / "checkpoints")):
        loaded = None
    checkpoint = own[0] if own else loaded
    if checkpoint is None:
        return config, None
    aliases = {checkpoint.path, load} if loaded else {checkpoint.path}
    if not (save / "config.json").exists():
        aliases.add(save)
    first = checkpoint.state["origins"]
    roles, references = {}, dict(config.references)
    for name, role in config.roles.items():
        places = {}
        for key in _PATH_KEYS:
            if Path(getattr(role, key)).expanduser().resolve() in aliases:
                written = first.get(name, first["actor"])[key]
                places[key] = expand_variables(written, f"the first {key} of {checkpoint.path}")
                if places[key] != written:
                    references[key, places[key]] = written
        roles[name] = role.replace(**places)
    return config.replace(roles=roles, references=references), None if own else loaded


def check_same_run(job: Job, checkpoint: Checkpoint) -> None:
    config, sources = job.config, job.sources
    changed = differences(checkpoint.state["identity"], job.identity, config)
    listed = "".join(f"\n    {line}" for line in changed)
    if changed and config.run.resume != "allow_changes":
        own = checkpoint.path.resolve().parents[1] == Path(config.run.save).expanduser().resolve()
        start_over = "save to a new folder, or resume to never (the old run is moved aside)"
        anew = start_over if own else "finetune to true to take only its weights"
        raise UserError(
            f"{checkpoint.path} comes from a different run:{listed}\n"
            f"Set megatron_training.{anew}. To go on with these changes, set resume to allow_changes."
            + _READ_DIFFERENTLY
            * _may_be_read_differently(checkpoint, changed)
        )
    for name in checkpoint.state["optimizer_steps"].keys() & sources.keys():
        _check_same_tensors(name, config.roles[name], sources[name], checkpoint.path / name)
    if changed:
        job.note(f"Going on with these changes (resume: allow_changes):{listed}")


def _check_same_tensors(name: str, role: RoleConfig, source: WeightSource, folder: Path) -> None:
    shapes, lora = dict(source.shapes), role.lora
    if role.has_adapters:
        shape, targets = shape_of(source.fields), lora.lora_target_modules
        repeats = repeated_factors(shape, targets)
        shapes = {tensor: size for tensor, size in shapes.items() if tensor == VALUE_HEAD}
        shapes |= {
            n: size for n, size in adapter_shapes(shape, targets, lora.lora_r).items() if n not in repeats
        }
    if open_checked(folder).shapes != shapes:
        keys = ", with these LoRA keys," * (role.has_adapters or is_adapter(folder))
        raise UserError(
            f"{ROLES[name].section}.load{keys} has other tensors than {folder}, so the run "
            "cannot go on with it. Set megatron_training.save to a new folder."
        )


def _may_be_read_differently(checkpoint: Checkpoint, changed: list[str]) -> bool:
    is_of_first_release = "pins" not in checkpoint.state["identity"]
    return is_of_first_release and any(c.startswith((TRAINING_DATA, HELD_OUT_DATA)) for c in changed)


def sources_at(job: Job, checkpoint: Checkpoint | None) -> dict[str, WeightSource]:
    """The trained roles take their weights from the checkpoint."""
    sources = dict(job.sources)
    if checkpoint:
        for name in checkpoint.state["optimizer_steps"].keys() & sources:
            if job.config.roles[name].has_adapters:
                sources[name] = replace(sources[name], resumed=checkpoint.path / name)
            else:
                sources[name] = replace(
                    sources[name], checkpoint=checkpoint.path / name, drawn={}, loaded=None
                )
    return sources


def groups_in_flight(job: Job, checkpoint: Checkpoint, state: LoopState) -> list[SavedGroup]:
    """After a change to the run their tokens may not fit it, so their rows are put back to start again."""
    groups = read_in_flight(checkpoint.path) if IN_FLIGHT in checkpoint.files else []
    positions = {group.position for group in groups}
    state.put_back = sorted(set(state.put_back) - positions)  # an amended checkpoint may have them in both
    if groups and differences(checkpoint.state["identity"], job.identity, job.config):
        job.note(f"The run has changed, so the {len(groups)} groups that were in flight start again.")
        state.put_back = sorted([*state.put_back, *positions])
        return []
    return groups


def _lasting(key: str, location: str, references: References) -> str:
    path = Path(location).expanduser()
    if reference := references.get((key, location)):
        is_relative = path.exists() and not path.is_absolute()
        return f"{escaped(str(Path.cwd()))}/{reference}" if is_relative else reference
    return str(path.absolute()) if path.exists() else location
