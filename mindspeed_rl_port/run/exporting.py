"""Finds the checkpoint or adapter that a path means, and writes it as a Hugging Face folder or PEFT's."""

from pathlib import Path
from typing import NamedTuple

from mindspeed_rl_port.errors import Note, UserError, write_failure
from mindspeed_rl_port.storage import checkpoints
from mindspeed_rl_port.storage.adapter_folder import ADAPTER_CONFIG, is_adapter


class LoraOptions(NamedTuple):
    unmerged: bool = False
    base: str = ""
    float32: bool = False


def export_checkpoint(
    source: Path, target: Path, check_optimizer: bool, lora: LoraOptions, note: Note
) -> None:
    if any(lora) and not is_adapter(source):
        raise UserError(f"{source} is not a LoRA adapter. Leave out --adapter, --base and --float32.")
    # These import torch, which takes seconds that a refused path should not cost.
    from mindspeed_rl_port.run.quiet import quiet_libraries
    from mindspeed_rl_port.weights.adapter_export import export_adapter, export_merged, open_on_base
    from mindspeed_rl_port.weights.export import export
    from mindspeed_rl_port.weights.torch_dist import METADATA, OPTIMIZER_PREFIX, ShardedFiles

    quiet_libraries()
    is_peft_folder = is_adapter(source) and not (source / METADATA).exists()
    if is_peft_folder and lora.unmerged:
        raise UserError(f"{source} is PEFT's folder already. Copy it, or leave out --adapter to merge it.")
    try:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise UserError(f"{target} is not an empty folder. Name a new one.")
        with checkpoints.refusing_damage(), checkpoints.scratch(target) as draft:
            if check_optimizer and not is_peft_folder:
                ShardedFiles(source).check(OPTIMIZER_PREFIX)  # the weights are checked as they are read
            if lora.unmerged:
                open_on_base(str(source), lora.base, note)  # PEFT and vLLM would take a wrong base unnoticed
                export_adapter(source, draft, lora.base)
            elif is_adapter(source):
                export_merged(str(source), draft, note, lora.base, lora.float32)
            else:
                export(source, draft)
            # Without its config, a folder that was cut short does not load.
            for file in sorted(
                draft.iterdir(), key=lambda file: file.name in ("config.json", ADAPTER_CONFIG)
            ):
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
    if checkpoint := checkpoints.find_checkpoint(path):
        return checkpoint.path / role
    if adapter := next(filter(is_adapter, (path, path / "adapter")), None):
        return adapter
    raise UserError(
        f"{path} holds no checkpoint. Name a run folder, one of its checkpoints/iter_* folders, or a LoRA "
        "adapter's folder."
    )
