"""Finds the checkpoint that a path means, and writes it as a Hugging Face folder."""

from pathlib import Path

from mindspeed_rl_port.errors import UserError, write_failure
from mindspeed_rl_port.storage import checkpoints


def export_checkpoint(source: Path, target: Path, check_optimizer: bool) -> None:
    # These import torch, which takes seconds that a refused path should not cost.
    from mindspeed_rl_port.run.quiet import quiet_libraries
    from mindspeed_rl_port.weights.export import export
    from mindspeed_rl_port.weights.torch_dist import OPTIMIZER_PREFIX, ShardedFiles

    quiet_libraries()
    try:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise UserError(f"{target} is not an empty folder. Name a new one.")
        with checkpoints.refusing_damage(), checkpoints.scratch(target) as draft:
            if check_optimizer:
                ShardedFiles(source).check(OPTIMIZER_PREFIX)  # the weights are checked as they are read
            export(source, draft)
            # Without its config, a folder that was cut short does not load.
            for file in sorted(draft.iterdir(), key=lambda file: file.name == "config.json"):
                file.rename(target / file.name)
    except OSError as error:
        raise UserError(f"Cannot write to {target}: {write_failure(error)}. Name another folder.") from error


def role_folder(path: Path, best: bool) -> Path:
    role = "actor"
    if (path.parent / checkpoints.STATE).exists() and path.is_dir():
        path, role = path.parent, path.name
    if best:
        whole, problems = checkpoints.list_checkpoints(path)
        if problems:
            raise UserError(f"{problems[-1]} It may be the best. Copy it again, or name a checkpoint.")
        if not (found := checkpoints.best_checkpoint(whole)):
            raise UserError(f"{path} is not a run folder with an evaluated checkpoint. Leave out --best.")
        path = found.path
    checkpoint = checkpoints.find_checkpoint(path)
    if checkpoint is None:
        raise UserError(
            f"{path} holds no checkpoint. Name a run folder, or one of its checkpoints/iter_* folders."
        )
    return checkpoint.path / role
